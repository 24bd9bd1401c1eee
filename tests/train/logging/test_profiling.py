import json
import time
from collections import Counter

import pytest
from helpers import events, interrupted_fit, model_weights, small_run
from torch.profiler import profile
from torch.testing import assert_close

import nmt

pytestmark = pytest.mark.slow


def spans(folder):
    trace = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return Counter(event["name"] for event in trace if event.get("cat") == "user_annotation")


def traced_steps(folder):
    return sorted(int(name.split()[1]) for name in spans(folder) if name.startswith("step "))


def test_a_trace_has_the_parts_of_five_steps_and_changes_no_run(short_corpus, tmp_path, caplog):
    traced, plain = (
        nmt.fit(small_run(short_corpus, tmp_path / str(on), max_steps=20, profile=on)) for on in (True, False)
    )
    assert traced_steps(traced) == [11, 12, 13, 14, 15] and f"{traced / 'trace.json'} has a trace" in caplog.text
    assert [spans(traced)[part] for part in ("data", "forward", "backward", "optimizer")] == [5] * 4
    assert events(traced) == events(plain) and not (plain / "trace.json").exists()
    assert_close(model_weights(traced), model_weights(plain), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "steps"),
    [({"max_steps": 1}, [1]), ({"max_steps": 8}, [4, 5, 6, 7, 8]), ({"max_steps": 20, "valid_every": 12}, [11, 12])],
)
def test_a_short_run_traces_its_last_steps_and_never_a_validation(short_corpus, tmp_path, keys, steps):
    assert traced_steps(nmt.fit(small_run(short_corpus, tmp_path, profile=True, **keys))) == steps


def test_a_run_that_stops_too_soon_says_so_and_traces_on_resuming(short_corpus, tmp_path, caplog):
    interrupted_fit(config := small_run(short_corpus, tmp_path, max_steps=30, profile=True), 3)
    assert "has traced nothing" in caplog.text
    assert traced_steps(nmt.fit(config)) == [14, 15, 16, 17, 18]


def test_writing_a_trace_is_not_counted_as_training(short_corpus, tmp_path, monkeypatch):
    clock, lost = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(lost))
    monkeypatch.setattr(profile, "export_chrome_trace", lambda *_: lost.append(10**6))
    nmt.fit(small_run(short_corpus, tmp_path, max_steps=20, max_minutes=60, profile=True))
    event = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert lost and event["step"] == 20 and event["seconds"] < 600 and event["target_tokens_per_second"] > 1


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_trace_that_cannot_be_written_does_not_end_the_run(short_corpus, tmp_path, caplog, monkeypatch, is_silent):
    if is_silent:
        monkeypatch.setattr(profile, "export_chrome_trace", lambda *_: None)
    else:
        (tmp_path / "trace.json").mkdir()
    assert events(nmt.fit(small_run(short_corpus, tmp_path, max_steps=2, profile=True)), "valid")
    assert "goes on without its trace" in caplog.text and not (tmp_path / "trace.json").is_file()
