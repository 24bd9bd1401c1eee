"""Drafts and the keep bias, against the uncached model."""

import random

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


def search(model, sources, **keys):
    return [best for best, *_ in engines.search(model, sources, **keys)]


def expected_token(source, output):
    source, output = [-1] * 3 + source + [3], [-1] * 3 + output
    places = [at for at in range(3, len(source)) if source[at - 2 : at] == output[-2:]]
    best = max(places, key=lambda at: (source[at - 3] == output[-3], -abs(at - len(output))), default=None)
    return best and source[best]


def plain_greedy(model, source, bias, limit):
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
    expected = [plain_greedy(model, source, bias, 13) for source in sources]
    for keys in ({"draft": "source"}, {"beam": 1}):
        found = search(model, sources, keep_bias=bias, max_output_length=13, **keys)
        assert [one.tokens for one in found] == [tokens for tokens, _ in expected]
        assert [one.log_prob for one in found] == pytest.approx([total for _, total in expected], abs=1e-3)


@pytest.mark.parametrize("spare_tokens", [1, 100, 10_000])
def test_it_holds_for_any_share_of_edits_and_length_of_guess(spare_tokens, monkeypatch):
    monkeypatch.setitem(speculative._SPARE_TOKENS, "cpu", spare_tokens)
    model, sources, shares = build(COPYING), random_ids(range(1, 80, 7)), set()
    for bias in (1, 2, 3, 4, 6):
        drafted, greedy = (search(model, sources, keep_bias=bias, draft=kind, beam=1) for kind in ("source", "none"))
        assert [one.tokens for one in drafted] == [one.tokens for one in greedy]
        shares.add(sum(one.tokens == source for one, source in zip(greedy, sources, strict=True)))
    assert len(shares) > 2


@pytest.mark.parametrize("keys", [{"draft": "source"}, {"beam": 1}, {"beam": 3}])
def test_a_huge_bias_returns_even_a_repetitive_source(keys):
    sources = [random.Random(length).choices([4, 5], k=length) for length in (1, 2, 9, 30)]
    assert [one.tokens for one in search(build(COPYING), sources, keep_bias=999, **keys)] == sources


@pytest.mark.parametrize(
    ("output", "passes"),
    [
        ([4, 5, 6, 7, 8, 9, 10], 1),
        ([4, 5, 19, 6, 7, 8, 9, 10], 2),
        ([4, 5, 8, 9, 10], 2),
        ([4, 5, 19, 7, 8, 9, 10], 3),
        ([4, 6, 5, 7, 8, 9, 10], 3),
    ],
)
def test_a_draft_is_taken_up_again_after_an_edit(output, passes):
    model, calls = build(MODELS["transformer"]), []

    def force_output(log_probs, progress):
        calls.append(progress)
        log_probs.scatter_(2, torch.tensor([*output, *[3] * 9])[progress.lengths][:, :, None], 0.0)

    assert search(model, [[4, 5, 6, 7, 8, 9, 10]], draft="source", processors=(force_output,))[0].tokens == output
    assert len(calls) == passes


@pytest.mark.parametrize("name", sorted(MODELS.keys() - REWINDING.keys()))
def test_a_decoder_that_cannot_rewind_says_so(name):
    with pytest.raises(nmt.UserError, match="take tokens back"):
        search(build(MODELS[name]), [[4, 5]], draft="source")


def test_beam_search_waits_for_its_leading_hypothesis():
    def sure_of_six_tokens(log_probs, progress):
        log_probs.fill_(-30)
        log_probs[:, :, 3] = -9
        log_probs[:, :, 3 if progress.lengths == 6 else 7] = 0

    keys = {"beam": 2, "length_penalty": 0, "processors": (sure_of_six_tokens,)}
    assert search(build(COPYING), [[7] * 6], **keys)[0].tokens == [7] * 6


def test_a_model_that_overflows_gives_no_candidate():
    model = build(COPYING)
    model.decoder_norm.weight.data.fill_(torch.nan)
    assert engines.search(model, [[4, 5]], draft="source") == [[]]


@pytest.mark.parametrize("keys", [{"beam": 2}, {"nbest": 2}])
def test_a_draft_has_no_beam(keys):
    with pytest.raises(nmt.UserError, match="greedy"):
        SearchConfig(draft="source", **keys)
