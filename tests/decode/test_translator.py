import gc
import json
import sys
import threading
from itertools import count, islice

import pytest
import torch
from helpers import UNSEEN, forced_log_prob, without_checksums

import nmt
from nmt.decode import windows
from nmt.decode.windows import streaming_windows
from nmt.formats.model_folder import load_spec, read_tensors

SOURCES = [source for source, _ in UNSEEN[:20]]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"batch_size": 3}, {"batch_tokens": 1}])
def test_batching_keeps_the_order_and_the_results(translator, options, monkeypatch):
    alone = [translator.translate([source])[0] for source in SOURCES]
    monkeypatch.setattr(windows, "WINDOW_LINES", 7)
    assert translator.translate(SOURCES, **options) == alone
    assert len(set(alone)) == len(alone)


@pytest.mark.parametrize("penalty", [0.0, 0.6, 1.0])
def test_n_best_scores_equal_forced_rescoring(translator, trained, penalty):
    spec = load_spec(trained)
    model = spec.build_with(read_tensors(trained, spec)).eval()
    results = translator.search(SOURCES[:4], beam=4, nbest=3, length_penalty=penalty)
    for source, hypotheses in zip(spec.tokenizers.source.encode(SOURCES[:4]), results, strict=True):
        expected = [forced_log_prob(model, source, one.tokens) / (len(one.tokens) + 1) ** penalty for one in hypotheses]
        assert [one.score for one in hypotheses] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)
        assert len({one.tokens for one in hypotheses}) == 3


def test_blank_lines_stay_blank(translator):
    translations = translator.translate(["a", "", " ", "b"], source_prefix="The ")
    assert [bool(text) for text in translations] == [True, False, False, True]
    assert translator.translate([]) == [] and translator.translate([""]) == [""]


def test_the_prefix_goes_before_each_source(translator):
    rest = "paid two euros at one o'clock."
    assert translator.translate([rest], source_prefix="The baker ") == translator.translate(["The baker " + rest])


def test_the_output_limit_holds(translator):
    assert {len(best.tokens) for best, *_ in translator.search(SOURCES, max_output_length=3)} == {3}


def test_a_very_long_line_is_translated_whole(translator):
    first, long, last = translator.search([SOURCES[0], " ".join(SOURCES * 15), SOURCES[1]])
    alone = translator.translate(SOURCES)
    assert [first[0].text, *(one.text for one in long), last[0].text] == [alone[0], " ".join(alone * 15), alone[1]]


def test_an_endless_input_streams(translator, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_LINES", 5)
    taken = count()
    assert len(list(islice(translator.search(SOURCES[0] for _ in taken), 7))) == 7
    assert 10 <= next(taken) <= 8 * 128 * torch.get_num_threads() + 20  # enough to refill the pools


def test_a_long_input_leaves_the_interpreters_settings_as_they_were(translator, monkeypatch):
    interval = sys.getswitchinterval()
    monkeypatch.setattr(windows, "WINDOW_LINES", 5)
    monkeypatch.setattr("nmt.decode.pipeline._GC_THRESHOLD", 2 * gc.get_threshold()[0])
    before, searches = gc.get_threshold(), [translator.search(SOURCES) for _ in range(2)]
    assert all(map(next, searches)) and gc.get_threshold() > before and sys.getswitchinterval() < interval
    for search in searches:
        list(search)
    assert gc.get_threshold() == before and sys.getswitchinterval() == interval


def test_a_pipe_gives_full_windows_when_it_is_fast_and_single_lines_when_it_is_slow(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_LINES", 50)
    answered = threading.Event()

    def producer():
        yield "alone"
        answered.wait(30)
        yield from map(str, range(120))
        raise nmt.UserError("bad line")

    stream = streaming_windows(producer())
    assert next(filter(None, stream)) == ["alone"]
    assert next(stream) == []
    monkeypatch.setattr(windows, "_BATCHING_SECONDS", 30)  # so that a busy machine does not matter
    answered.set()
    assert [len(window) for window in islice(filter(None, stream), 3)] == [50, 50, 20]
    with pytest.raises(nmt.UserError, match="bad line"):
        next(stream)


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ("one string", {}, "list of lines"),
        (["a", None], {}, "line 2"),
        (["a", "x" * 1_100_000], {}, "line 2 is over 1 MB"),
        (["a"], {"bean": 2}, "did you mean beam"),
        (["\ud83d"], {}, "not valid text"),
        (["a"], {"beam": "wide"}, "beam must be of type int"),
        (["a"], {"beam": 0}, "beam must be at least 1"),
        (["a"], {"beam": 2, "nbest": 3}, "set beam=3"),
    ],
)
def test_bad_calls_are_explained(translator, lines, options, message):
    with pytest.raises(nmt.UserError, match=message):
        translator.translate(lines, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "upgrade nmt"),
        ({"architecture": "os.system"}, "unknown architecture"),
        ({"model": {"width": 32}}, "cannot load"),
        ({"model": {"depth": 1}}, "is damaged"),
    ],
)
def test_a_bad_config_is_explained(trained_copy, changes, message):
    path = without_checksums(trained_copy / "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(nmt.UserError, match=message):
        nmt.Translator.load(trained_copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.model"])
def test_a_truncated_or_missing_file_is_named(trained_copy, name):
    path = trained_copy / name
    for damage in (lambda: path.write_bytes(path.read_bytes()[:100]), path.unlink):
        damage()
        with pytest.raises(nmt.UserError, match=name):
            nmt.Translator.load(trained_copy)
