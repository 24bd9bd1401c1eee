"""Speculative decoding and keep_bias, against the uncached model."""

import random
from contextlib import closing

import engines
import pytest
import torch
from helpers import MODELS, build, random_ids, uncached_log_probs

import nmt
from nmt.decode.config import SearchConfig
from nmt.decode.search import speculative

COPYING = MODELS["transformer-distance-copy"]
REWINDING = {
    name: MODELS[name] for name in MODELS if name.startswith("transformer") or name in ("universal", "universal-act")
}


def search(model, sources, **options):
    return [best for best, *_ in engines.search(model, sources, **options)]


def expected_token(source, output):
    source, output = [-1] * 3 + source + [3], [-1] * 3 + output
    positions = [at for at in range(3, len(source)) if source[at - 2 : at] == output[-2:]]
    best = max(positions, key=lambda at: (source[at - 3] == output[-3], -abs(at - len(output))), default=None)
    return best and source[best]


def reference_greedy(model, source, bias, limit):
    output, total = [], 0.0
    while True:
        scores = uncached_log_probs(model, source, output)[-1]
        if expected := expected_token(source, output):
            scores = scores - bias * (torch.arange(20) != expected)
        scores[: 3 if output else 4] = -torch.inf
        token = 3 if len(output) == limit else int(scores.argmax())
        total += float(scores[token])
        if token == 3:
            return output, total
        output.append(token)


@pytest.mark.parametrize("name", REWINDING)
@pytest.mark.parametrize("bias", [0, 2.5])
def test_a_draft_gives_what_greedy_search_gives(name, bias):
    model, sources = build(REWINDING[name]), random_ids([1, 12, 5, 9, 14, 3])
    expected = [reference_greedy(model, source, bias, 13) for source in sources]
    for options in ({"draft": "source"}, {"beam": 1}):
        results = search(model, sources, keep_bias=bias, max_output_length=13, **options)
        assert [one.tokens for one in results] == [tokens for tokens, _ in expected]
        assert [one.log_prob for one in results] == pytest.approx([total for _, total in expected], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("pass_cost", [0, 24, 10_000])
def test_a_draft_matches_greedy_search_for_any_edit_rate_and_draft_length(pass_cost, monkeypatch):
    monkeypatch.setitem(speculative._PASS_COST, "cpu", pass_cost)
    model, sources, fractions = build(COPYING), random_ids(range(1, 80, 7)), set()
    for bias in (1, 2, 3, 4, 6):
        drafted, greedy = (search(model, sources, keep_bias=bias, draft=kind, beam=1) for kind in ("source", "none"))
        assert [one.tokens for one in drafted] == [one.tokens for one in greedy]
        fractions.add(sum(one.tokens == source for one, source in zip(greedy, sources, strict=True)))
    assert len(fractions) > 2


@pytest.mark.parametrize("options", [{"draft": "source"}, {"beam": 1}, {"beam": 3}])
def test_a_huge_bias_returns_even_a_repetitive_source(options):
    sources = [random.Random(length).choices([4, 5], k=length) for length in (1, 2, 9, 30)]
    assert [one.tokens for one in search(build(COPYING), sources, keep_bias=999, **options)] == sources


@pytest.mark.parametrize(
    ("output", "passes"),
    [
        ([4, 5, 6, 7, 8, 9, 10], 1),
        ([4, 5, 19, 6, 7, 8, 9, 10], 2),
        ([4, 5, 8, 9, 10], 2),
        ([4, 5, 19, 7, 8, 9, 10], 3),
        ([4, 6, 5, 7, 8, 9, 10], 3),
        ([19, 5, 6, 7, 8, 18, 10], 4),  # the first pass shows the second edit
    ],
)
def test_drafting_resumes_after_an_edit(output, passes):
    model, calls = build(MODELS["transformer"]), []

    def force_output(log_probs, context):
        calls.append(context)
        log_probs.scatter_(2, torch.tensor([*output, *[3] * 9])[context.lengths][:, :, None], 0.0)

    assert search(model, [[4, 5, 6, 7, 8, 9, 10]], draft="source", processors=(force_output,))[0].tokens == output
    assert len(calls) == passes


@pytest.mark.parametrize(
    ("drafts_per_core", "options", "sentences", "drafts"),
    [
        (4, {"may_draft": True, "beam": 1}, 4, True),
        (4, {"may_draft": True, "draft": "source"}, 1000, False),
        (4, {"draft": "source"}, 1000, True),  # or else a model that cannot rewind would fail only on short inputs
        (None, {"may_draft": True, "draft": "source"}, 1000, True),
        (None, {"may_draft": True, "beam": 1}, 1, False),
    ],
)
def test_greedy_search_replaces_a_draft_where_it_is_faster(drafts_per_core, options, sentences, drafts, monkeypatch):
    runs, run = [], speculative.SpeculativeSearch.run
    monkeypatch.setattr(speculative.SpeculativeSearch, "run", lambda self: runs.append(self) or run(self))
    with closing(engines.scheduler_for(build(MODELS["transformer"]))) as scheduler:
        scheduler.limits = scheduler.limits._replace(drafts_per_core=drafts_per_core)
        scheduler.submit(engines.segments_for([[4, 5]] * sentences, max_output_length=2, **options))[0].result()
    assert bool(runs) == drafts


@pytest.mark.parametrize("name", sorted(MODELS.keys() - REWINDING.keys()))
def test_a_decoder_that_cannot_rewind_says_so(name):
    with pytest.raises(nmt.UserError, match="that can rewind"):
        search(build(MODELS[name]), [[4, 5]], draft="source")


def test_beam_search_waits_for_its_best_hypothesis():
    def sure_of_six_tokens(log_probs, context):
        log_probs.fill_(-30)
        log_probs[:, :, 3] = -9
        log_probs[:, :, 3 if context.lengths == 6 else 7] = 0

    options = {"beam": 2, "length_penalty": 0, "processors": (sure_of_six_tokens,)}
    assert search(build(COPYING), [[7] * 6], **options)[0].tokens == [7] * 6


def test_a_model_that_overflows_gives_no_candidate():
    model = build(COPYING)
    model.decoder_norm.weight.data.fill_(torch.nan)
    assert engines.search(model, [[4, 5]], draft="source") == [[]]


@pytest.mark.parametrize("options", [{"beam": 2}, {"nbest": 2}])
def test_a_draft_has_no_beam(options):
    with pytest.raises(nmt.UserError, match="greedy"):
        SearchConfig(draft="source", **options)
