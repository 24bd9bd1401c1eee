"""Keeping the workers busy on a stream of windows, whose results come out in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Generic, Protocol, TypeVar

from nmt.decode.pairs import Pair, Pairs, PairScore
from nmt.decode.passage import Passage
from nmt.decode.rounds import Results, correct_again
from nmt.decode.search import Found
from nmt.decode.tasks import Setting, Task
from nmt.decode.windows import Row
from nmt.decode.workers import Workers
from nmt.errors import UserError
from nmt.parallel.threads import Threads, own_cores, set_own_cores

Outcome = TypeVar("Outcome", covariant=True)

_QUEUED_FOR_A_WORKER = 4  # batches, behind the oldest window: the others' work while a slow one finishes that
_SECONDS_BETWEEN_CHECKS = 0.5


class _Batched(Protocol[Outcome]):
    """A window, as tasks."""

    tasks: list[Task]

    def results(self, found: Sequence[Found]) -> Outcome: ...


def search_windows(
    windows: Iterable[list[tuple[str, ...]]], setting: Setting, workers: Workers
) -> Generator[Results, None, None]:
    """A row is a line, with its own target prefix after it if the lines have those."""
    config = setting.config
    if (config.draft != "none" or config.keep_bias) and not setting.spec.tokenizers.joint:
        raise UserError(
            "draft and keep_bias need one vocabulary for both sides, and this model has two; leave them out"
        )

    def passage(rows: list[tuple[str, ...]], first_line: int) -> Passage:
        lines, *starts = zip(*rows, strict=True)
        return Passage(lines, setting, first_line, *starts)

    def search(lines: list[str]) -> Results:
        rows: list[tuple[str, ...]] = [(line,) for line in lines]
        return [one for results in _run([rows], passage, workers) for one in results]

    with closing(_run(windows, passage, workers)) as first_rounds:
        for results in first_rounds:
            yield correct_again(results, search, config.rounds) if config.rounds > 1 else results


def score_windows(
    windows: Iterable[list[Pair]], setting: Setting, workers: Workers
) -> Generator[list[PairScore], None, None]:
    return _run(windows, lambda pairs, first_line: Pairs(pairs, setting, first_line), workers)


def _run(
    windows: Iterable[list[Row]], prepare: Callable[[list[Row], int], _Batched[Outcome]], workers: Workers
) -> Generator[Outcome, None, None]:
    """Windows are read ahead of their results, but never past an empty one, which says that the next may be long."""
    with closing(_Queue[Outcome](workers)) as queue:
        for batched in _prepared(windows, prepare):
            workers.check()
            yield from queue.add(batched) if batched else queue.drain()


def _prepared(
    windows: Iterable[list[Row]], prepare: Callable[[list[Row], int], _Batched[Outcome]]
) -> Iterator[_Batched[Outcome] | None]:
    """None is a pause, and one comes last."""
    first_line = 1
    try:
        for rows in windows:
            yield prepare(rows, first_line) if rows else None
            first_line += len(rows)
    except Exception:
        yield None  # what came before a bad line is still translated
        raise
    yield None


class _Queue(Generic[Outcome]):
    def __init__(self, workers: Workers) -> None:
        self._workers, self._count, self._cores = workers, workers.count, own_cores()
        self._threads = Threads(self._count, awaited=workers.are_threads)  # a process cannot give up its batch
        self._windows: deque[tuple[_Batched[Outcome], list[Future[Found]]]] = deque()

    def add(self, batched: _Batched[Outcome]) -> Iterator[Outcome]:
        """Yields earlier results until the queue is short again."""
        workers, company = self._workers, max(min(len(batched.tasks), self._count), 1)
        takes_all_cores = workers.are_threads and (company < self._count or company == 1)
        if takes_all_cores:
            yield from self.drain()
        if takes_all_cores and company == 1:
            yield batched.results([workers.run(task, self._threads.is_closed) for task in batched.tasks])
            return
        futures = [self._threads.submit(partial(self._run, task, company)) for task in batched.tasks]
        self._windows.append((batched, futures))
        while self._windows and (takes_all_cores or self._is_full() or self._is_oldest_done()):
            yield self._take()

    def drain(self) -> Iterator[Outcome]:
        while self._windows:
            yield self._take()

    def close(self) -> None:
        self._threads.close()

    def _is_full(self) -> bool:
        queued = sum(len(futures) or 1 for _, futures in islice(self._windows, 1, None))
        return queued >= _QUEUED_FOR_A_WORKER * self._count

    def _is_oldest_done(self) -> bool:
        return all(future.done() for future in self._windows[0][1])

    def _take(self) -> Outcome:
        batched, futures = self._windows.popleft()
        while True:
            done, waiting = wait(futures, _SECONDS_BETWEEN_CHECKS, FIRST_EXCEPTION)
            self._workers.check()
            for future in done:
                future.result()  # raises what it raised
            if not waiting:
                return batched.results([future.result() for future in futures])

    def _run(self, task: Task, company: int) -> Found:
        if self._workers.are_threads:
            set_own_cores(self._cores // company)
        return self._workers.run(task, self._threads.is_closed)
