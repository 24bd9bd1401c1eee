from itertools import product

import engines
import pytest
import torch
from helpers import MODELS, build, forced_log_prob, random_ids, random_model, uncached_log_probs

from nmt.models.transformer import Transformer

EOS = 3


@pytest.fixture(params=product(["refilled", "fixed"], ["in step", "as on a GPU"]), ids=", ".join)
def search(request, monkeypatch):
    if request.param[0] == "fixed":
        monkeypatch.setattr(Transformer, "cache_shape", lambda _: None)
        monkeypatch.setattr("nmt.decode.engine.fixed._GPU_GROWTH", 6)

    def search(model, sources, width, limits, penalty=1.0, **options):
        segments = engines.segments_for(
            sources, None, limits, beam=width, nbest=width, length_penalty=penalty, **options
        )
        return engines.run(model, segments, len(model.head.weight), as_on_a_gpu=request.param[1] != "in step")

    return search


def reference_beam_search(model, source, width, limit, penalty):
    """One sentence, no cache, Python lists. A width of 1 is greedy search."""
    live, finished, leader_has_ended = [(0.0, [])], [], False
    while live and not (leader_has_ended and len(finished) >= width):
        extensions = []
        for total, prefix in live:
            log_probs = uncached_log_probs(model, source, prefix)[-1].tolist()
            allowed = [EOS] if len(prefix) == limit else range(EOS if prefix else EOS + 1, len(log_probs))
            extensions += [(total + log_probs[token], [*prefix, token]) for token in allowed]
        extensions = sorted(extensions, reverse=True)[: 2 * width]
        leader_has_ended |= extensions[0][1][-1] == EOS
        finished += [(total / len(ids) ** penalty, ids[:-1]) for total, ids in extensions[:width] if ids[-1] == EOS]
        live = [(total, ids) for total, ids in extensions if ids[-1] != EOS][:width]
    return [ids for _, ids in sorted(finished, reverse=True)[:width]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("width", "penalty"), [(1, 1.0), (2, 0.0), (4, 1.0), (5, 0.6)])
def test_a_batch_gives_each_sentence_the_reference_searchs_result(search, seed, width, penalty):
    torch.manual_seed(seed)
    model, sources, limits = random_model(9), random_ids([1, 14, 3, 5, 2], 9), [4, 25, 7, 9, 1]
    for source, limit, results in zip(
        sources, limits, search(model, sources, width, limits, penalty, batch_size=3), strict=True
    ):
        assert [one.tokens for one in results] == reference_beam_search(model, source, width, limit, penalty)
        for one in results:
            assert one.log_prob == pytest.approx(forced_log_prob(model, source, one.tokens), abs=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_every_architecture_gives_the_reference_searchs_result(search, name):
    model, sources, limits = build(MODELS[name], 9), random_ids([1, 8, 3], 9), [3, 8, 5]
    for source, limit, results in zip(sources, limits, search(model, sources, 3, limits), strict=True):
        assert [one.tokens for one in results] == reference_beam_search(model, source, 3, limit, 1.0)
        assert results[0].log_prob == pytest.approx(forced_log_prob(model, source, results[0].tokens), abs=1e-3)


@pytest.mark.parametrize("width", [39, 64])
@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_beam_as_wide_as_the_search_space_finds_all_of_it_in_order(search, width, penalty):
    model, source = random_model(7), [4, 6, 5]
    space = [list(ids) for length in (1, 2, 3) for ids in product([4, 5, 6], repeat=length)]
    space.sort(key=lambda ids: -forced_log_prob(model, source, ids) / (len(ids) + 1) ** penalty)
    assert [one.tokens for one in search(model, [source], width, [3], penalty)[0]] == space


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_finite_distinct_hypotheses(search, dtype):
    exact, model = random_model(6), random_model(6)
    model.load_state_dict(exact.state_dict())
    results = search(model.to(dtype), [[4, 5]], 8, [5])[0]
    assert len({tuple(one.tokens) for one in results}) == 8
    for one in results:
        assert one.log_prob == pytest.approx(forced_log_prob(exact, [4, 5], one.tokens), abs=0.3)


@pytest.mark.parametrize("width", [1, 3])
def test_a_model_that_favors_eos_still_gives_a_token(search, width):
    def favor_eos(log_probs, context):
        log_probs[:, :, EOS] += 100

    assert {len(one.tokens) for one in search(random_model(), [[4, 5]], width, [9], processors=(favor_eos,))[0]} == {1}


@pytest.mark.parametrize("width", [1, 3])
def test_logits_processors_know_each_slot_after_others_have_left(search, width):
    def only_own_token(log_probs, context):
        log_probs.masked_fill_(torch.arange(20) != (context.slots + 10)[:, None, None], -1000)

    results = search(random_model(), random_ids([2, 2, 2]), width, [1, 5, 3], processors=(only_own_token,))
    assert [best.tokens for best, *_ in results] == [[10], [11] * 5, [12] * 3]


@pytest.mark.parametrize("width", [1, 3])
def test_a_model_that_gives_nan_ends_with_no_hypothesis(search, width):
    model = random_model()
    model.decoder_norm.weight.data.fill_(torch.nan)
    assert search(model, [[4, 5]], width, [9]) == [[]]
