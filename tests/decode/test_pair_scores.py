import json
import math
import random
from contextlib import closing
from itertools import starmap
from pathlib import Path

import engines
import pytest
import torch
from helpers import MODELS, UNSEEN, build, random_ids, uncached_log_probs, write_lines
from pretrained import checkpoint, pytestmark  # noqa: F401

import nmt
from nmt.decode import windows
from nmt.decode.search import forced
from nmt.models.prepacking import cpu_backend, use_backend

SOURCES, TARGETS = map(list, zip(*UNSEEN[:12], strict=True))
T5_STYLE = nmt.TransformerConfig(
    width=64, heads=2, feed_forward=64, encoder_layers=1, decoder_layers=2, positions="relative"
)


@pytest.mark.parametrize("name", MODELS)
def test_each_token_has_the_uncached_models_log_probability(name, monkeypatch):
    monkeypatch.setitem(forced._TOKENS_PER_PASS, "cpu", 9)
    model, sources, targets = build(MODELS[name]), random_ids([4, 1, 6]), random_ids([0, 13, 5])
    results = engines.run(model, list(map(engines.request_options().pair, sources, targets)))
    for source, target, (one,) in zip(sources, targets, results, strict=True):
        expected = uncached_log_probs(model, source, target).gather(1, torch.tensor([*target, 3])[:, None])
        assert one.log_probs == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def pairs_that_share_prefixes(seed):
    """Several targets for each source. With two tokens to choose from, some are equal, or a prefix of another."""
    rng, sources = random.Random(seed), random_ids([4, 1, 6, 4, 9])
    counts = [1, 6, 2, 9, 3]
    return [
        (source, rng.choices([4, 5], k=rng.randrange(9)))
        for source, count in zip(sources, counts, strict=True)
        for _ in range(count)
    ]


@pytest.mark.parametrize("name", [*MODELS, "t5"])
@pytest.mark.parametrize(("per_pass", "per_tree"), [(9, 30), (256, 1024)])
def test_targets_that_share_a_source_score_as_they_do_alone(name, per_pass, per_tree, monkeypatch):
    monkeypatch.setitem(forced._TOKENS_PER_PASS, "cpu", per_pass)
    monkeypatch.setattr(forced, "_MAX_TREE_TOKENS", per_tree)
    model, pairs = build(MODELS.get(name, T5_STYLE)), pairs_that_share_prefixes(per_pass)
    results = engines.run(model, list(starmap(engines.request_options().pair, pairs)))
    for (source, target), (one,) in zip(pairs, results, strict=True):
        expected = uncached_log_probs(model, source, target).gather(1, torch.tensor([*target, 3])[:, None])
        assert one.tokens == target and one.log_probs == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_with_the_cpu_kernels_a_tree_scores_exactly_as_padded_rows_do(dtype):
    model, pairs = build(T5_STYLE), pairs_that_share_prefixes(0)
    use_backend(model, cpu_backend(model, dtype))
    if not model.fused_decoder:
        pytest.skip("the C++ kernels are not built")
    together, alone = (
        engines.run(model, list(starmap(engines.request_options(batch_size=size).pair, pairs))) for size in (None, 1)
    )
    assert together == alone


def test_a_source_is_encoded_once_and_a_shared_prefix_is_decoded_once(monkeypatch):
    model, shapes = build(T5_STYLE), []
    pairs = [([7, 8], target) for target in ([4, 5, 6, 7], [4, 5, 9, 7], [4, 5])]
    with closing(engines.scheduler_for(model)) as scheduler:
        for name in ("encode", "advance"):
            call = getattr(model, name)
            monkeypatch.setattr(model, name, lambda x, y, call=call: shapes.append(x.shape) or call(x, y))
        scheduler.submit(list(starmap(engines.request_options().pair, pairs)))[0].result()
    assert shapes == [(1, 3), (1, 1, 7)]


@pytest.mark.parametrize("name", ["trained", "t5", "bart", "bart-untied", "marian-separate"])
@pytest.mark.parametrize("search", [{"nbest": 3}, {"sample": True, "target_prefix": "Der"}], ids=["beam", "sample"])
def test_a_hypothesis_gets_the_searchs_own_score(trained, name, search):
    translator = nmt.Translator.load(
        trained if name == "trained" else checkpoint(name), devices="cpu", precision="fp32"
    )
    options = {"length_penalty": 0.6, "source_prefix": "The "}
    results = [
        one for line in translator.search(SOURCES[:4], max_output_length=15, **search, **options) for one in line
    ]
    scored = translator.score((one.source for one in results), (one.tokens for one in results), **options)
    assert [pair.score for pair in scored] == pytest.approx([one.score for one in results], abs=1e-4)


def test_true_pairs_beat_mismatched_ones_in_any_batches(translator, monkeypatch):
    true = list(translator.score(SOURCES, TARGETS))
    assert min(pair.score for pair in true) > max(pair.score for pair in translator.score(SOURCES, TARGETS[::-1]))
    monkeypatch.setattr(windows, "WINDOW_LINES", 5)
    again = translator.score(SOURCES, TARGETS, batch_size=2)
    assert [pair.score for pair in again] == pytest.approx([pair.score for pair in true], abs=1e-4)


def test_the_command_scores_its_own_output_as_the_search_did(run, trained):
    write_lines(Path("in"), [*SOURCES, ""])
    options = [f"model={trained}", "input=in", "precision=fp32"]
    results = [json.loads(line)["hypotheses"][0] for line in run("translate", *options, "format=jsonl").splitlines()]
    write_lines(Path("out"), [one["text"] for one in results])
    scores = [float(line) for line in run("translate", *options, "target=out", "stats=stats").splitlines()]
    assert scores == pytest.approx([one["score"] for one in results], abs=1e-4)
    assert json.loads(Path("stats").read_text())["sentences"] == 13
    record = json.loads(run("translate", *options, "target=out", "format=jsonl").splitlines()[0])
    assert "".join(record["pieces"]).replace("▁", " ") == f" {results[0]['text']}</s>"
    assert sum(record["log_probs"]) / len(record["pieces"]) == pytest.approx(record["score"])


def test_a_pair_that_is_too_long_is_named_and_the_rest_go_on(run, trained, caplog):
    write_lines(Path("in"), ["a", "a " * 2000, "", "a"])
    write_lines(Path("out"), ["", "b", "b", "b"])
    options = [f"model={trained}", "input=in", "target=out"]
    scores = [float(line) for line in run("translate", *options).splitlines()]
    assert [math.isfinite(score) and score < 0 for score in scores] == [True, False, True, True]
    assert json.loads(run("translate", *options, "format=jsonl").splitlines()[1])["score"] is None
    assert "Line 2 has over 1024 tokens" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["target=out", "beam=2"], "beam is a search option"),
        (["target=out", "glossary=out"], "glossary is a search option"),
        (["target=out", "format=diff"], "use format=text or jsonl"),
        (["target="], "target= names no file"),
        (["target=short"], "in has 2, short has 1"),
        (["target=out", "output=out"], "output is the same file as target"),
        (["target=-", "input=-"], "cannot both be standard input"),
    ],
)
def test_bad_options_of_the_command_are_rejected(run, trained, options, message):
    for name, lines in {"in": SOURCES[:2], "out": TARGETS[:2], "short": TARGETS[:1]}.items():
        write_lines(Path(name), lines)
    assert message in run("translate", f"model={trained}", "input=in", *options, fails=True)


@pytest.mark.parametrize(
    ("targets", "message"),
    [("b", "not one string"), (["b", "c"], "the same length"), ([[10**6]], "ids below"), ([None], "not a string")],
)
def test_bad_targets_from_python_are_rejected(translator, targets, message):
    with pytest.raises(nmt.UserError, match=message):
        list(translator.score(["a"], targets))
