"""Decoding on several threads and in several processes."""

import gc
import logging
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, islice
from unittest.mock import Mock

import psutil
import pytest
import torch
from helpers import MODELS, UNSEEN, assert_alike, small_run
from processes import ask, assert_all_end, family, run_python, started

import nmt
from nmt.decode import windows
from nmt.decode.engine.pools import SteppingPool
from nmt.parallel.children import spawn_children, wait_for_results
from nmt.parallel.threads import get_intra_op_threads

SOURCES = [source for source, _ in UNSEEN[:24]]
LINES = [*SOURCES[:9], "", " ", " ".join(SOURCES), *[""] * 16, *SOURCES[9:]]
pytestmark = pytest.mark.slow


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def watch_steps(monkeypatch, before):
    step = SteppingPool.step
    monkeypatch.setattr(SteppingPool, "step", lambda pool: (before(pool), step(pool))[1])


@pytest.mark.parametrize(("lines", "engines", "each"), [(1, 1, 4), (2, 2, 2), (8, 4, 1)])
def test_the_cores_are_split_by_the_work_at_hand(trained, threads, monkeypatch, lines, engines, each):
    threads(1)
    translator = nmt.Translator.load(trained, devices="cpu", precision="fp32")
    alone = translator.translate(SOURCES[:lines])
    seen, all_at_once = {}, threading.Barrier(engines, timeout=30)

    def note(pool):
        if threading.get_ident() not in seen:
            all_at_once.wait()
            seen[threading.get_ident()] = (
                torch.get_num_threads(),
                ThreadPoolExecutor().submit(get_intra_op_threads).result(),
            )

    watch_steps(monkeypatch, note)
    threads(4)
    assert translator.translate(SOURCES[:lines], batch_size=1) == alone
    assert list(seen.values()) == [(each, 4)] * engines and torch.get_num_threads() == 4  # other threads keep all four


def test_a_custom_model_is_never_in_two_threads_at_once(short_corpus, tmp_path, threads, monkeypatch):
    nmt.fit(replace(small_run(short_corpus, tmp_path, max_steps=1), model=MODELS["example"]))
    threads(4)
    seen = []
    watch_steps(monkeypatch, lambda pool: seen.append((threading.get_ident(), len(pool.running))))
    translator = nmt.Translator.load(tmp_path, devices="cpu", allow_code=True)
    with ThreadPoolExecutor(2) as callers:
        list(callers.map(lambda _: translator.translate(SOURCES, beam=64, max_output_length=2), range(2)))
    assert len({thread for thread, _ in seen}) == 1 and max(size for _, size in seen) == 16  # 1,024 hypotheses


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
    print(len(next(left_open)), len(translator.submit("The baker paid.").result()))
threading.Thread(target=work).start()
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (0, "1 1\n") and "Traceback" not in result.stderr, result.stderr


def test_an_endless_input_is_read_a_bounded_way_ahead_and_threads_end_with_the_translator(trained, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_LINES", 4)
    taken, running = count(), set(threading.enumerate())
    with nmt.Translator.load(trained, devices="cpu", precision="fp32") as translator:
        results = translator.search((SOURCES[number % 24] for number in taken), batch_size=1)
        assert [best.text for (best,) in islice(results, 6)] == translator.translate(SOURCES[:6])
        assert next(taken) <= 12 + 8 * torch.get_num_threads()
    assert set(threading.enumerate()) <= running
    for use in (lambda: list(results), lambda: translator.translate(SOURCES), lambda: translator.submit("a")):
        with pytest.raises(nmt.UserError, match="has been closed"):
            use()


def test_a_translator_that_is_dropped_frees_its_model_but_not_during_a_search(trained, translator):
    fresh = nmt.Translator.load(trained, devices="cpu", precision="fp32")
    model, results = weakref.ref(fresh._engine._scheduler._runners[0].engine._replica.model), fresh.search(SOURCES)
    del fresh
    assert [best.text for (best,) in results] == translator.translate(SOURCES)
    del results
    deadline = time.monotonic() + 3  # less than an idle engine waits
    while gc.collect() is not None and model():
        assert time.monotonic() < deadline


def test_closing_frees_the_model_at_once_though_a_future_is_kept(trained):
    fresh = nmt.Translator.load(trained, devices="cpu", precision="fp32")
    model, future = weakref.ref(fresh._engine._scheduler._runners[0].engine._replica.model), fresh.submit(SOURCES[0])
    assert future.result()[0].text == fresh.translate(SOURCES[:1])[0]
    gc.disable()
    try:
        fresh.close()
        assert model() is None
    finally:
        gc.enable()


def test_a_translator_works_on_both_sides_of_a_fork(trained):
    script = f"""
import os, nmt
translator = nmt.Translator.load({str(trained)!r}, devices="cpu")
before = translator.submit("The baker paid.").result()
if child := os.fork():
    os.waitpid(child, 0)
print(translator.submit("The baker paid.").result(30) == before, flush=True)
"""
    assert run_python("-c", script).stdout.split() == ["True", "True"]


def test_after_a_fork_several_devices_say_what_to_do_and_serve_the_parent_still(trained):
    script = f"""
import os, nmt
translator = nmt.Translator.load({str(trained)!r}, devices=["cpu", "cpu"])
before = translator.translate(["The baker paid."])
if child := os.fork():
    os.waitpid(child, 0)
    print(translator.translate(["The baker paid."] * 9) == before * 9)
else:
    try:
        translator.translate(["The baker paid."])
    except nmt.UserError as error:
        print(error)
    translator.close()
"""
    said, is_same = run_python("-c", script).stdout.splitlines()
    assert said.endswith("load it after forking") and is_same == "True"


def test_workers_do_not_repeat_each_others_warnings(caplog):
    with spawn_children("worker", [torch.device("cpu")] * 2) as children:
        for child in children:
            child.send(lambda: logging.getLogger("nmt").warning("No kernels."))
        wait_for_results(children)
    assert caplog.messages == ["No kernels."]


def test_python_waits_at_exit_for_an_engine_that_frees_its_model(trained):
    """If it did not, a thread that is in torch would abort the process."""
    script = f"""
import nmt, threading, time
class Slow:
    def __del__(self):
        started.set(), time.sleep(0.5), print("freed by", threading.current_thread().name, flush=True)
started, translator = threading.Event(), nmt.Translator.load({str(trained)!r}, devices="cpu")
scheduler, held = translator._engine._scheduler, threading.Event()
scheduler.part, deliver = Slow(), type(scheduler)._deliver
type(scheduler)._deliver = lambda self, outcomes: (deliver(self, outcomes), outcomes and held.wait())
translator.translate(["The baker paid."])
del translator, scheduler
held.set(), started.wait(30)
"""
    assert run_python("-c", script).stdout == "freed by nmt-engine\n"


def test_lines_before_a_bad_one_are_still_translated(translator, threads, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_LINES", 4)
    threads(2)
    results = translator.search([*SOURCES[:8], None], batch_size=1)
    assert len(list(islice(results, 8))) == 8
    with pytest.raises(nmt.UserError, match="line 9"):
        next(results)


def test_a_pool_that_does_not_fit_is_halved_and_not_tried_again(trained, translator, threads, monkeypatch, caplog):
    expected, tried, max_slots = translator.translate(SOURCES), [], 6

    def allocate(pool):
        tried.append(len(pool.running))
        if len(pool.running) > max_slots:
            raise torch.OutOfMemoryError

    threads(1)
    watch_steps(monkeypatch, allocate)
    fresh = nmt.Translator.load(trained, devices="cpu", precision="fp32")
    assert fresh.translate(SOURCES) == expected and tried[:3] == [24, 12, 6]
    tried.clear()
    assert fresh.translate(SOURCES) == expected and max(tried) <= 6
    assert caplog.text.count("ran out of memory") == 1
    later = time.monotonic() + 1000
    monkeypatch.setattr("nmt.decode.engine.engine.time", Mock(monotonic=lambda: later))
    assert fresh.translate(SOURCES) == expected and 24 in tried
    max_slots = 0
    with pytest.raises(nmt.UserError, match="one sentence does not fit in memory; lower beam"):
        fresh.translate(SOURCES)


def test_processes_give_one_replicas_results_bypass_a_slow_one_and_close(trained, translator, threads, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_LINES", 7)
    threads(1)
    others = set(psutil.Process().children())
    with nmt.Translator.load(trained, devices=["cpu", "cpu"], precision="fp32") as pair:
        slow, quick = set(psutil.Process().children()) - others
        next(pair.search(LINES, batch_size=1))  # an aborted search must not leave results for the next
        for options in ({"beam": 1}, {"nbest": 2, "batch_size": 3}):
            assert_alike(pair.search(LINES, **options), translator.search(LINES, **options))

        glossary = {"driver": "Chauffeur"}
        assert pair.translate(SOURCES, glossary=glossary) == translator.translate(SOURCES, glossary=glossary)

        slow.suspend()
        futures, deadline = [pair.submit(line, batch_size=1) for line in SOURCES], time.time() + 30
        while sum(future.done() for future in futures) < len(SOURCES) - 2:  # all but those that the slow one holds
            assert time.time() < deadline
            time.sleep(0.01)
        slow.resume()
        assert [future.result()[0].text for future in futures] == translator.translate(SOURCES)
    assert_all_end([slow, quick], 0)


@pytest.mark.parametrize(("ending", "status"), [("killed worker", 2), ("ctrl-c", 130), ("closed reader", 0)])
def test_an_open_pipe_is_answered_at_once_and_no_worker_is_left(trained, translator, ending, status):
    options = [f"model={trained}", "precision=fp32", "devices=[cpu,cpu]"]
    with started("nmt-translate", *options, start_new_session=True) as process:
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
