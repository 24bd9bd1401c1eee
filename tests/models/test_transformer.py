"""The Transformer against PyTorch's, and what every architecture must do: mask, learn, and decode incrementally."""

import random

import numpy as np
import pytest
import torch
from helpers import CPU, MODELS, build, random_ids, random_model, token_pairs, uncached_log_probs, vocabulary
from torch import nn
from torch.testing import assert_close

from nmt.models.build import build_model
from nmt.models.config import load_preset
from nmt.models.layers.embeddings import sinusoids

SOURCE_LENGTHS, TARGET_LENGTHS = [6, 2, 4], [3, 7, 1]


@pytest.fixture(params=MODELS)
def model(request):
    return build(MODELS[request.param])


@pytest.fixture
def sources():
    return random_ids(SOURCE_LENGTHS)


@pytest.fixture
def targets():
    return random_ids(TARGET_LENGTHS)


@pytest.fixture
def batch(sources, targets):
    return token_pairs(sources, targets).batch(np.arange(3), CPU)


def torch_reference(model):
    """PyTorch's own pre-norm Transformer, with our weights."""
    reference = nn.Transformer(16, 2, 2, 2, 32, dropout=0.0, batch_first=True, norm_first=True)
    for weight in reference.parameters():
        weight.data.zero_()
    for ours, theirs in zip(
        [*model.encoder, *model.decoder], [*reference.encoder.layers, *reference.decoder.layers], strict=True
    ):
        for number, block in enumerate(ours.children(), 1):
            getattr(theirs, f"norm{number}").load_state_dict(block.norm.state_dict())
        for block, name in zip(list(ours.children())[:-1], ("self_attn", "multihead_attn"), strict=False):
            getattr(theirs, name).in_proj_weight.data = torch.cat([block.query.weight, block.key_value.weight])
            getattr(theirs, name).out_proj.weight = block.output.weight
        theirs.linear1.weight, theirs.linear2.weight = ours.feed_forward.expand.weight, ours.feed_forward.output.weight
    reference.encoder.norm, reference.decoder.norm = model.encoder_norm, model.decoder_norm
    return reference


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_transformer_matches_pytorch(batch):
    model = random_model()
    source, target = (
        model.target_embedding(tokens) * 4 + sinusoids(torch.arange(tokens.size(1)), 16)
        for tokens in (batch.source, batch.target)
    )
    future, padding = nn.Transformer.generate_square_subsequent_mask(target.size(1)), ~batch.source_mask
    expected = torch_reference(model)(
        source, target, tgt_mask=future, src_key_padding_mask=padding, memory_key_padding_mask=padding
    )
    hidden = model.decode(batch.target, batch.target_mask, model.encode(batch.source, batch.source_mask)).hidden
    assert_close(hidden[batch.target_mask], expected[batch.target_mask], atol=1e-4, rtol=1e-4)


def test_a_padded_batch_has_the_loss_of_its_sentences_alone(model, batch, sources, targets):
    expected = sum(
        nn.functional.nll_loss(uncached_log_probs(model, source, target), torch.tensor([*target, 3]), reduction="sum")
        for source, target in zip(sources, targets, strict=True)
    )
    assert_close(model(batch).metrics["loss"], expected)


def test_the_source_and_the_past_matter_and_the_future_does_not(model):
    base = uncached_log_probs(model, [4, 5, 6], [7, 8, 9])
    assert (base - uncached_log_probs(model, [4, 5, 10], [7, 8, 9])).abs().amax(1).min() > 1e-4
    change = (base - uncached_log_probs(model, [4, 5, 6], [7, 10, 9])).abs().amax(1)
    assert change[:2].max() == 0 and change[2:].min() > 1e-4


@pytest.mark.parametrize(
    ("name", "joint"), [(name, joint) for name in MODELS for joint in (True, False) if joint or "copy" not in name]
)
def test_every_parameter_gets_a_gradient(name, batch, joint):
    model = build(MODELS[name], joint=joint).train()
    model(batch, 0.1).total.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()] == []
    assert (model.head.weight is model.target_embedding.weight) == getattr(MODELS[name], "tied_output", True)
    assert (model.source_embedding is model.target_embedding) == joint


@pytest.mark.parametrize(
    ("name", "layers", "width", "inner", "heads"),
    [("tiny", 4, 128, 256, 4), ("small", 3, 256, 1024, 4), ("base", 6, 512, 2048, 8), ("big", 6, 1024, 4096, 16)],
)
def test_presets_have_their_documented_sizes(name, layers, width, inner, heads):
    with torch.device("meta"):
        model = build_model(load_preset(f"transformer_{name}"), vocabulary(100), vocabulary(100), True)
    matrices = sum(weight.numel() for weight in model.parameters() if weight.dim() == 2)
    assert matrices == 100 * width + layers * (12 * width**2 + 4 * width * inner)
    assert model.decoder[0].cross_attention.heads == heads


def last_log_probs(model, sources, prefixes, count):
    """[sentences, beams, count, vocabulary], from one pass without a cache."""
    beams, targets = len(prefixes[0]), [prefix for group in prefixes for prefix in group]
    pairs = token_pairs([source for source in sources for _ in range(beams)], targets)
    batch = pairs.batch(np.arange(len(targets)), CPU)
    memory = model.encode(batch.source, batch.source_mask)
    log_probs = model.head.log_probs(model.decode(batch.target, batch.target_mask, memory).hidden, memory)
    last = [row[mask][-count:] for row, mask in zip(log_probs, batch.target_mask, strict=True)]
    return torch.stack(last).unflatten(0, (-1, beams))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("beams", [1, 3])
@torch.no_grad()
def test_the_kv_cache_matches_the_uncached_model_after_any_search_operation(model, seed, beams):
    """Advance by several tokens, reorder, rewind and drop at random, and track the same tokens in plain lists."""
    rng = random.Random(seed)
    sources = random_ids([3, 1, 2, 3, 2])
    batch = token_pairs(sources, sources).batch(np.arange(5), CPU)
    state = model.start(model.encode(batch.source, batch.source_mask), beams)
    model.advance(torch.full((5, beams, 1), 2), state)
    prefixes = [[[] for _ in range(beams)] for _ in sources]
    for step in range(14):
        count = rng.randint(1, 4)
        tokens = torch.randint(4, 20, (len(sources), beams, count))
        log_probs = model.head.log_probs(model.advance(tokens, state), state.memory)
        for row, beam in np.ndindex(len(sources), beams):
            prefixes[row][beam] = prefixes[row][beam] + tokens[row, beam].tolist()
        assert_close(log_probs, last_log_probs(model, sources, prefixes, count), atol=1e-4, rtol=1e-4)
        parents = torch.randint(beams, (len(sources), beams))
        state.reorder(parents)
        prefixes = [
            [group[parent] for parent in chosen] for group, chosen in zip(prefixes, parents.tolist(), strict=True)
        ]
        if state.can_rewind and rng.random() < 0.4:
            counts = [rng.randint(0, min(len(group[0]), 3)) for group in prefixes]
            state.rewind(torch.tensor(counts))
            prefixes = [
                [prefix[: len(prefix) - n] for prefix in group] for group, n in zip(prefixes, counts, strict=True)
            ]
        if step % 4 == 3:
            order = state.drop(torch.arange(len(sources)) == rng.randrange(len(sources))).tolist()
            sources, prefixes = [sources[row] for row in order], [prefixes[row] for row in order]
    assert len(sources) == 2


@torch.no_grad()
def test_per_beam_tensors_follow_their_beams_and_cannot_rewind(batch):
    model = random_model()
    state = model.start(model.encode(batch.source, batch.source_mask), 2)
    state.per_beam["cell"] = torch.tensor([[0, 1], [10, 11], [20, 21]])
    state.reorder(torch.tensor([[0, 0], [1, 0], [1, 1]]))
    assert state.drop(torch.tensor([True, False, False])).tolist() == [2, 1]
    assert state.per_beam["cell"].tolist() == [[21, 21], [11, 10]]
    with pytest.raises(ValueError, match="cannot rewind"):
        state.rewind(torch.tensor([1, 0]))


@torch.no_grad()
def test_dropping_sentences_does_not_modify_the_models_tensors(batch):
    model = random_model()
    memory = model.encode(batch.source, batch.source_mask)
    states, state = memory.states.clone(), model.start(memory, 1)
    state.per_sentence |= {"states": memory.states, "shared": torch.ones(4).expand(3, 4)}
    state.drop(torch.tensor([True, False, False]))
    state.drop(torch.tensor([True, False]))
    assert torch.equal(memory.states, states) and torch.equal(state.per_sentence["states"], states[1:2])
