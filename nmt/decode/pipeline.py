"""Keeping the engines busy on a stream of windows, whose results come out in order.

Cutting a stream of lines into windows. Lines are sorted inside a window, so its size bounds memory and delay.

Correcting the corrections, until nothing changes.
"""

import gc
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from nmt.decode.engine.client import EngineClient
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.hypotheses import Hypothesis
from nmt.decode.processing.lines import Lines
from nmt.decode.processing.pairs import Pair, Pairs, PairScore
from nmt.decode.request import Job, Results, Segment
from nmt.errors import UserError

Row = TypeVar("Row", bound=Sequence[Sized])  # a line, and the line of another file that goes with it, if any

NBestLists = list[list[Hypothesis]]  # for each line of a window

Outcome = TypeVar("Outcome", covariant=True)

_POOLS_AHEAD = 2  # of segments behind the oldest window, which refill the slots while that one is written
_OBJECTS_BETWEEN_COLLECTIONS, _SWITCH_SECONDS = 50_000, 1e-4


class _Window(Protocol[Outcome]):
    segments: list[Segment]

    def receive(self, found: Results) -> bool:
        """Returns whether it now has other segments to search."""

    def results(self) -> Outcome: ...


class _Pending(Generic[Outcome]):
    """A window in the engine. It has no future once its results are ready."""

    def __init__(self, window: _Window[Outcome], lines: int, workers: EngineClient) -> None:
        self.window, self.size, self.is_in_first_pass = window, max(len(window.segments), lines), True
        self.future: Future[Results] | None = workers.submit(window.segments)

    def advance(self, workers: EngineClient) -> None:
        if self.future and self.future.done() and not self.future.exception():
            has_more, self.is_in_first_pass = self.window.receive(self.future.result()), False
            self.future = workers.submit(self.window.segments) if has_more else None


def search_windows(
    windows: Iterable[list[tuple[str, ...]]], frontend: Frontend, workers: EngineClient
) -> Generator[NBestLists, None, None]:
    """A row is a line, with its own target prefix after it if the lines have those."""
    with closing(_run(windows, partial(Lines, frontend), workers)) as first_rounds:
        for results in first_rounds:
            yield _later_rounds(results, frontend, workers)


def submit_line(row: tuple[str, ...], frontend: Frontend, workers: EngineClient) -> Future[list[Hypothesis]]:
    lines = Lines(frontend, [row])

    def finish(found: Results) -> list[Hypothesis]:
        while lines.receive(found):
            found = workers.submit(lines.segments).result()
        return _later_rounds(lines.results(), frontend, workers)[0]

    return workers.then(workers.submit(lines.segments), finish)


def score_windows(
    windows: Iterable[list[Pair]], frontend: Frontend, workers: EngineClient
) -> Generator[list[PairScore], None, None]:
    return _run(windows, partial(Pairs, frontend), workers)


def _later_rounds(results: NBestLists, frontend: Frontend, workers: EngineClient) -> NBestLists:
    def search(lines: list[str]) -> NBestLists:
        rows: list[tuple[str, ...]] = [(line,) for line in lines]
        return [one for results in _run([rows], partial(Lines, frontend), workers) for one in results]

    rounds = frontend.config.rounds
    return iterate_corrections(results, search, rounds, frontend.typed_tag) if rounds > 1 else results


def _run(
    windows: Iterable[list[Row]], prepare: Callable[[list[Row], int], _Window[Outcome]], workers: EngineClient
) -> Generator[Outcome, None, None]:
    """Windows are read ahead of their results, but never past an empty one, which says that the next may be long."""
    pending: deque[_Pending[Outcome]] = deque()
    slots, is_long = 1, False
    with ExitStack() as stack:
        stack.callback(lambda: [one.future.cancel() for one in pending if one.future])
        for window, lines in _prepared(windows, prepare):
            workers.check()
            if window:
                slots = max([slots, *(workers.slots(segment.pool_key) for segment in window.segments[:1])])
                pending.append(_Pending(window, lines, workers))
                if len(pending) == 2 and not is_long:
                    is_long = True
                    stack.enter_context(_rare_collections())
                    stack.enter_context(_quick_thread_switches())
            while pending:
                for one in pending:
                    one.advance(workers)
                if not (future := pending[0].future):
                    yield pending.popleft().window.results()
                elif future.done():
                    future.result()  # raises if it has failed, and else the next turn advances it
                elif window and _has_room(pending, _POOLS_AHEAD * slots):
                    break
                else:
                    futures = [one.future for one in pending if one.future and not _has_failed(one.future)]
                    wait(futures, return_when=FIRST_COMPLETED)


def _has_failed(future: Future[Results]) -> bool:
    return future.done() and future.exception() is not None


def _has_room(pending: Sequence[_Pending[Any]], ahead: int) -> bool:
    """A window's second pass queues behind the first passes of later ones, so it must not keep more from being read."""
    first, later = ([one.size for one in pending if one.is_in_first_pass is wanted] for wanted in (True, False))
    return sum(first[1:]) < ahead and sum(later[1:]) < 2 * ahead


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Lines in flight would set off a collection of all torch's objects every few thousand, which starves a GPU."""
    before = gc.get_threshold()[0]
    if is_raised := 0 < before < _OBJECTS_BETWEEN_COLLECTIONS:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(before)


@contextmanager
def _quick_thread_switches() -> Iterator[None]:
    """An engine gives up the GIL at each call of torch, and would wait 5 ms for this thread to give it back."""
    before = sys.getswitchinterval()
    if is_lowered := before > 2 * _SWITCH_SECONDS:  # it is stored rounded
        sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        if is_lowered:
            sys.setswitchinterval(before)


def _prepared(
    windows: Iterable[list[Row]], prepare: Callable[[list[Row], int], _Window[Outcome]]
) -> Iterator[tuple[_Window[Outcome] | None, int]]:
    """Each with its number of lines. None is a pause, and one comes last."""
    first_line = 1
    try:
        for rows in windows:
            try:
                window = prepare(rows, first_line) if rows else None
            except UserError:  # line by line, up to the bad one
                yield from ((prepare([row], number), 1) for number, row in enumerate(rows, first_line))
            else:
                yield window, len(rows)
            first_line += len(rows)
    except Exception:
        yield None, 0  # what came before a bad line is still translated
        raise
    yield None, 0


def iterate_corrections(
    first: NBestLists, search: Callable[[list[str]], NBestLists], rounds: int, tag_of: Callable[[str], str]
) -> NBestLists:
    """A line is settled when a round gives a text that it has had before. It keeps the round before that one."""
    results = list(first)
    changing = {row: {best.source, best.text} for row, (best, *_) in enumerate(first) if best.text != best.source}
    for _ in range(rounds - 1):
        if not changing:
            break
        lines = [tag_of(first[row][0].source) + results[row][0].text for row in changing]
        for row, hypotheses in zip(list(changing), search(lines), strict=True):
            if hypotheses[0].text in changing[row]:
                del changing[row]
            else:
                changing[row].add(hypotheses[0].text)
                results[row] = [replace(one, source=first[row][0].source) for one in hypotheses]
    return results


def run_job(job: Job[Outcome], search: Callable[[list[Segment]], Results]) -> Outcome:
    try:
        segments = next(job)
        while True:
            segments = job.send(search(segments))
    except StopIteration as stop:
        return stop.value
