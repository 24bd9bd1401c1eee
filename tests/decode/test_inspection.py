"""`translator.model`, `translator.tokenizer` and `translator.attention`."""

import shutil
from dataclasses import replace

import pytest
import torch
from helpers import LSTM, MODELS, UNIVERSAL, UNSEEN, model_weights, small_run
from pretrained import checkpoint

import nmt
from nmt.io.tensors import write_tensors

SOURCES = [source for source, _ in UNSEEN[:5]]
SOURCE, TARGET = UNSEEN[0]


@pytest.fixture
def fresh(trained):
    with nmt.Translator.load(trained, precision="int8") as translator:
        yield translator


def test_the_model_has_all_its_weights_and_gradients_and_looking_changes_nothing(fresh, trained):
    before, tokenizer = [*fresh.search(SOURCES)], fresh.tokenizer
    model = fresh.model
    assert isinstance(model, nmt.Transformer) and model is fresh.model
    assert all(torch.equal(model.state_dict()[name], weight) for name, weight in model_weights(trained).items())
    labels = tokenizer.target.encode(TARGET, add_eos=True)
    source, target = torch.tensor([tokenizer.encode(SOURCE, add_eos=True)]), torch.tensor([[2, *labels[:-1]]])
    memory = model.encode(source, source >= 0)
    log_probs = model.head.log_probs(model.decode(target, target >= 0, memory).hidden, memory)[
        0, range(len(labels)), labels
    ]
    (expected,) = nmt.Translator.load(trained, precision="fp32").score([SOURCE], [TARGET])
    assert log_probs.tolist() == pytest.approx(expected.log_probs, abs=1e-4)
    log_probs.sum().backward()
    assert model.encoder[0].feed_forward.expand.weight.grad.any()
    fresh.attention(SOURCE, TARGET)
    assert [*fresh.search(SOURCES)] == before


def test_a_hook_runs_in_translation_until_it_is_removed(fresh, trained):
    expected, block = (
        nmt.Translator.load(trained, precision="fp32").translate(SOURCES),
        fresh.model.decoder[0].feed_forward,
    )
    handle = block.register_forward_hook(lambda module, inputs, output: output * 0)
    assert fresh.translate(SOURCES) != expected
    handle.remove()
    assert fresh.translate(SOURCES) == expected


@pytest.mark.parametrize("through_data", [True, False])
def test_an_edit_of_the_weights_is_translated_with_and_saved(fresh, tmp_path, through_data):
    before, weight = fresh.translate(SOURCES), fresh.model.decoder[1].cross_attention.output.weight
    with torch.no_grad():
        (weight.data if through_data else weight)[:, :48] = 0
    fresh.save(tmp_path / "ablated")
    assert (
        before
        != fresh.translate(SOURCES)
        == nmt.Translator.load(tmp_path / "ablated", precision="fp32").translate(SOURCES)
    )
    with pytest.raises(nmt.UserError, match="not empty"):
        fresh.save(tmp_path / "ablated")
    fresh.model.extra = torch.nn.Linear(2, 2)
    with pytest.raises(nmt.UserError, match="only weights"):
        fresh.save(tmp_path / "other")


def test_hooks_see_only_the_users_text_and_an_equal_attention_changes_nothing(fresh, trained, caplog):
    expected, model, lengths = nmt.Translator.load(trained, precision="fp32").translate(SOURCES), fresh.model, []
    block = model.decoder[0].self_attention

    def attend(query, kv, mask):
        query, key, value = (part.transpose(1, 2) for part in (query, *kv.unbind(2)))
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask.dense).transpose(1, 2)

    block.attend = attend
    block.register_forward_hook(lambda module, inputs, output: lengths.append(output.size(1)))
    assert fresh.translate(SOURCES) == expected and {*lengths} == {4} and "without a KV cache" not in caplog.text


def test_weights_that_were_replaced_since_loading_are_not_shown_as_the_model(trained_copy):
    translator = nmt.Translator.load(trained_copy)
    write_tensors(trained_copy / "model.safetensors", {name: -one for name, one in model_weights(trained_copy).items()})
    with pytest.raises(nmt.UserError, match="have changed"):
        _ = translator.model


def test_the_tokenizer_takes_one_sentence_or_many(translator):
    tokenizer, (best,) = translator.tokenizer, next(translator.search([SOURCE]))
    assert tokenizer.decode(best.tokens) == tokenizer.decode(torch.tensor([2, *best.tokens, 3, 0])) == best.text
    assert tokenizer.decode(tokenizer.encode(SOURCES)) == SOURCES and tokenizer.decode([]) == ""
    assert "".join(tokenizer.tokenize(SOURCE)).replace("▁", " ").strip() == SOURCE
    for call in (lambda: tokenizer.decode("text"), lambda: tokenizer.decode([10**6]), lambda: tokenizer.encode([1])):
        with pytest.raises(nmt.UserError):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_attention_is_that_of_transformers(name):
    from transformers import AutoModelForSeq2SeqLM

    translator = nmt.Translator.load(checkpoint(name))
    ours, tokenizer = translator.attention(SOURCE, TARGET), translator.tokenizer
    source, target = (
        tokenizer.encode(SOURCE, add_eos=True),
        [tokenizer.vocabulary.bos, *tokenizer.target.encode(TARGET)],
    )
    peer = AutoModelForSeq2SeqLM.from_pretrained(checkpoint(name), attn_implementation="eager").eval()
    theirs = peer(torch.tensor([source]), decoder_input_ids=torch.tensor([target]), output_attentions=True)
    for kind in ("cross", "encoder", "decoder"):
        torch.testing.assert_close(getattr(ours, kind), torch.cat(theirs[f"{kind}_attentions"]), atol=1e-4, rtol=1e-3)
    assert ours.cross.shape[2:] == (len(ours.target), len(ours.source)) and ours.source[-1] == ours.target[-1] == "</s>"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shape"), [(LSTM, (1, 1)), (replace(LSTM, input_feeding=False), (1, 1)), (UNIVERSAL, (3, 2))]
)
def test_other_architectures_give_a_distribution_for_each_target_token(short_corpus, tmp_path, model, shape):
    folder = nmt.fit(replace(small_run(short_corpus, tmp_path, max_steps=1), model=model))
    weights = nmt.Translator.load(folder).attention(SOURCE, TARGET)
    assert weights.cross.shape == (*shape, len(weights.target), len(weights.source))
    torch.testing.assert_close(weights.cross.sum(3), torch.ones(weights.cross.shape[:3]))


@pytest.mark.slow
def test_attention_that_nmt_cannot_see_is_refused(short_corpus, trained, tmp_path):
    folder = nmt.fit(replace(small_run(short_corpus, tmp_path / "run", max_steps=1), model=MODELS["example"]))
    with pytest.raises(nmt.UserError, match="its own cross-attention"):
        nmt.Translator.load(folder, allow_code=True).attention(SOURCE, TARGET)
    ensemble = nmt.Translator.load([trained, shutil.copytree(trained, tmp_path / "copy")])
    assert len(ensemble.model) == 2
    with pytest.raises(nmt.UserError, match="ensemble"):
        ensemble.attention(SOURCE, TARGET)
