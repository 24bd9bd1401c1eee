"""Decoding on several threads and in several processes."""

import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, islice
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import MODELS, UNSEEN, small_run
from processes import ask, assert_all_end, family, run_python, started

import nmt
from nmt.decode import windows
from nmt.decode.replica import Replica
from nmt.parallel.threads import own_cores

SOURCES = [source for source, _ in UNSEEN[:24]]
LINES = [*SOURCES[:9], "", " ", " ".join(SOURCES), *[""] * 16, *SOURCES[9:]]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def watch_searches(monkeypatch, before):
    search = Replica._search

    def watched(self, task, rows, hooks):
        before(rows)
        return search(self, task, rows, hooks)

    monkeypatch.setattr(Replica, "_search", watched)


@pytest.mark.parametrize(("batches", "workers", "each"), [(1, 1, 4), (2, 2, 2), (8, 4, 1)])
def test_the_cores_are_split_by_the_work_at_hand(translator, threads, monkeypatch, batches, workers, each):
    threads(1)
    alone = translator.translate(SOURCES[:batches])
    seen, all_at_once = [], threading.Barrier(workers, timeout=30)

    def note(rows):
        all_at_once.wait()
        seen.append((torch.get_num_threads(), ThreadPoolExecutor().submit(own_cores).result()))

    watch_searches(monkeypatch, note)
    threads(4)
    assert translator.translate(SOURCES[:batches], batch_size=1) == alone
    assert seen == [(each, 4)] * batches and torch.get_num_threads() == 4  # other threads keep all four


def test_a_custom_model_is_never_in_two_threads_at_once(short_corpus, tmp_path, threads, monkeypatch):
    nmt.fit(replace(small_run(short_corpus, tmp_path, max_steps=1), model=MODELS["example"]))
    threads(4)
    seen = []
    watch_searches(monkeypatch, lambda rows: seen.append((threading.current_thread(), len(rows))))
    translator = nmt.Translator.load(tmp_path, devices="cpu", allow_code=True)
    translator.translate(SOURCES, beam=64, max_output_length=2)
    assert sorted(seen) == [(threading.current_thread(), 8), (threading.current_thread(), 16)]  # 1,024 hypotheses


def test_work_goes_on_after_the_main_thread_and_a_search_left_open_lets_python_exit(short_corpus, trained, tmp_path):
    script = f"""
import itertools, pathlib, threading, torch, nmt, helpers
def work():
    global left_open
    threading.main_thread().join()
    torch.set_num_threads(2)
    nmt.fit(helpers.small_run(pathlib.Path({str(short_corpus)!r}), {str(tmp_path)!r}, max_steps=2))
    nmt.decode.windows.WINDOW_LINES = 4
    translator = nmt.Translator.load({str(trained)!r}, devices="cpu")
    left_open = translator.search(itertools.repeat("The baker paid."), batch_size=1)
    print(len(next(left_open)))
threading.Thread(target=work).start()
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (0, "1\n") and "Traceback" not in result.stderr, result.stderr


def test_an_endless_input_is_read_a_bounded_way_ahead_and_threads_end_with_it(translator, threads, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_LINES", 4)
    threads(2)
    taken, running = count(), threading.active_count()
    results = translator.search((SOURCES[number % 24] for number in taken), batch_size=1)
    assert [best.text for (best,) in islice(results, 6)] == translator.translate(SOURCES[:6])
    assert next(taken) <= 16
    results.close()
    assert threading.active_count() <= running


def test_lines_before_a_bad_one_are_still_translated(translator, threads, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_LINES", 4)
    threads(2)
    results = translator.search([*SOURCES[:8], None], batch_size=1)
    assert len(list(islice(results, 8))) == 8
    with pytest.raises(nmt.UserError, match="line 9"):
        next(results)


def test_a_batch_that_does_not_fit_is_halved_and_not_tried_again(trained, translator, monkeypatch, caplog):
    expected, tried, most = translator.translate(SOURCES), [], 6

    def allocate(rows):
        tried.append(len(rows))
        if len(rows) > most:
            raise torch.OutOfMemoryError

    watch_searches(monkeypatch, allocate)
    own = nmt.Translator.load(trained, devices="cpu", precision="fp32")
    assert own.translate(SOURCES) == expected and tried[:3] == [24, 12, 6]
    tried.clear()
    assert own.translate(SOURCES) == expected and max(tried) <= 6
    assert caplog.text.count("ran out of memory") == 1
    later = time.monotonic() + 1000
    monkeypatch.setattr("nmt.decode.replica.time", SimpleNamespace(monotonic=lambda: later))
    assert own.translate(SOURCES) == expected and 24 in tried
    most = 0
    with pytest.raises(nmt.UserError, match="one sentence does not fit in memory; lower beam"):
        own.translate(SOURCES)


def test_a_translator_on_one_device_can_be_pickled_and_closed(translator):
    with pickle.loads(pickle.dumps(translator)) as copy:
        assert copy.translate(SOURCES[:2]) == translator.translate(SOURCES[:2])
    with pytest.raises(nmt.UserError, match="has been closed"):
        copy.translate(SOURCES)


def test_processes_give_one_replicas_results_pass_a_slow_one_by_and_close(trained, translator, threads, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_LINES", 7)
    threads(1)
    others = set(psutil.Process().children())
    with nmt.Translator.load(trained, devices=["cpu", "cpu"], precision="fp32") as pair:
        slow, quick = set(psutil.Process().children()) - others
        next(pair.search(LINES, batch_size=1))  # a search that is given up leaves no answer for the next
        for options in ({"beam": 1}, {"nbest": 2, "batch_size": 3}):
            assert list(pair.search(LINES, **options)) == list(translator.search(LINES, **options))

        child_type, answered = type(pair._workers._children[0]), []
        answer = child_type.answer
        monkeypatch.setattr(child_type, "answer", lambda child: (answer(child), answered.append(child))[0])
        slow.suspend()
        translations, deadline = ThreadPoolExecutor().submit(pair.translate, SOURCES, batch_size=1), time.time() + 30
        while len(answered) < 14:  # past the end of the window that the slow one holds up
            assert time.time() < deadline
            time.sleep(0.01)
        slow.resume()
        assert translations.result() == translator.translate(SOURCES)
    assert_all_end([slow, quick], 0)


@pytest.mark.parametrize(("ending", "status"), [("killed worker", 2), ("ctrl-c", 130), ("closed reader", 0)])
def test_an_open_pipe_is_answered_at_once_and_no_worker_is_left(trained, translator, ending, status):
    keys = [f"model={trained}", "precision=fp32", "devices=[cpu,cpu]"]
    with started("nmt-translate", *keys, start_new_session=True) as process:
        assert ask(process, SOURCES[0]) == translator.translate(SOURCES[:1])[0]
        _, second = workers = family(process)
        if ending == "killed worker":
            second.kill()
        elif ending == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.stdout.close()
            print(SOURCES[0], file=process.stdin, flush=True)
        assert process.wait(30) == status
        log = process.stderr.read()
    assert log.startswith("nmt-translate: error: worker 1 (cpu) was killed by SIGKILL") if status == 2 else not log
    assert_all_end(workers, 0)
