"""Keeping the engines busy on a stream of windows, whose results come out in order."""

import gc
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Protocol, TypeVar

from nmt.decode.pairs import Pair, Pairs, PairScore
from nmt.decode.passage import Hypothesis, Passage, Setting
from nmt.decode.request import Found, Segment
from nmt.decode.rounds import Results, correct_again
from nmt.decode.windows import Row
from nmt.decode.workers import Workers

Outcome = TypeVar("Outcome", covariant=True)

_POOLS_AHEAD = 2  # of segments behind the oldest window, which refill the slots while that one is written
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class _Prepared(Protocol[Outcome]):
    """A window, as segments."""

    segments: list[Segment]

    def results(self, found: Found) -> Outcome: ...


def search_windows(
    windows: Iterable[list[tuple[str, ...]]], setting: Setting, workers: Workers
) -> Generator[Results, None, None]:
    """A row is a line, with its own target prefix after it if the lines have those."""
    with closing(_run(windows, partial(Passage, setting), workers)) as first_rounds:
        for results in first_rounds:
            yield _later_rounds(results, setting, workers)


def submit_line(row: tuple[str, ...], setting: Setting, workers: Workers) -> Future[list[Hypothesis]]:
    passage = Passage(setting, [row])
    found = workers.submit(passage.segments)
    return workers.then(found, lambda found: _later_rounds(passage.results(found), setting, workers)[0])


def score_windows(
    windows: Iterable[list[Pair]], setting: Setting, workers: Workers
) -> Generator[list[PairScore], None, None]:
    return _run(windows, partial(Pairs, setting), workers)


def _later_rounds(results: Results, setting: Setting, workers: Workers) -> Results:
    def search(lines: list[str]) -> Results:
        rows: list[tuple[str, ...]] = [(line,) for line in lines]
        return [one for results in _run([rows], partial(Passage, setting), workers) for one in results]

    return correct_again(results, search, setting.config.rounds) if setting.config.rounds > 1 else results


def _run(
    windows: Iterable[list[Row]], prepare: Callable[[list[Row], int], _Prepared[Outcome]], workers: Workers
) -> Generator[Outcome, None, None]:
    """Windows are read ahead of their results, but never past an empty one, which says that the next may be long."""
    pending: deque[tuple[_Prepared[Outcome], Future[Found], int]] = deque()
    slots, is_long = 1, False
    with ExitStack() as stack:
        stack.callback(lambda: [future.cancel() for _, future, _ in pending])
        for window, lines in _prepared(windows, prepare):
            workers.check()
            if window:
                pending.append((window, workers.submit(window.segments), max(len(window.segments), lines)))
                slots = max([slots, *(workers.slots(segment.kind) for segment in window.segments[:1])])
                if len(pending) == 2 and not is_long:
                    is_long = True
                    stack.enter_context(_rare_collections())
            while pending:
                oldest, future, size = pending[0]
                if window and not future.done() and sum(one[2] for one in pending) - size < _POOLS_AHEAD * slots:
                    break
                found = future.result()
                pending.popleft()
                yield oldest.results(found)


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


def _prepared(
    windows: Iterable[list[Row]], prepare: Callable[[list[Row], int], _Prepared[Outcome]]
) -> Iterator[tuple[_Prepared[Outcome] | None, int]]:
    """Each with its number of lines. None is a pause, and one comes last."""
    first_line = 1
    try:
        for rows in windows:
            yield prepare(rows, first_line) if rows else None, len(rows)
            first_line += len(rows)
    except Exception:
        yield None, 0  # what came before a bad line is still translated
        raise
    yield None, 0
