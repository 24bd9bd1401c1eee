"""Keeping the workers busy on a stream of windows, whose results come out in order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import closing
from functools import partial
from itertools import islice

from nmt.decode.config import SearchConfig
from nmt.decode.passage import Passage
from nmt.decode.replica import Found, Task
from nmt.decode.rounds import Results, correct_again
from nmt.decode.workers import Workers
from nmt.errors import UserError
from nmt.models.folder import ModelSpec
from nmt.parallel.threads import Threads, own_cores, set_own_cores

_QUEUED_FOR_A_WORKER = 4  # batches, behind the oldest window: the others' work while a slow one finishes that
_SECONDS_BETWEEN_CHECKS = 0.5


def search_windows(
    windows: Iterable[list[str]], spec: ModelSpec, workers: Workers, config: SearchConfig
) -> Generator[Results, None, None]:
    if (config.draft != "none" or config.keep_bias) and not spec.tokenizers.joint:
        raise UserError(
            "draft and keep_bias need one vocabulary for both sides, and this model has two; leave them out"
        )

    def search(lines: list[str]) -> Results:
        return [hypotheses for results in _search_once([lines], spec, workers, config) for hypotheses in results]

    with closing(_search_once(windows, spec, workers, config)) as first_rounds:
        for results in first_rounds:
            yield correct_again(results, search, config.rounds) if config.rounds > 1 else results


def _search_once(
    windows: Iterable[list[str]], spec: ModelSpec, workers: Workers, config: SearchConfig
) -> Generator[Results, None, None]:
    """Windows are read ahead of their results, but never past an empty one, which says that the next may be long."""
    with closing(_Queue(workers)) as queue:
        for lines in _ending_in_a_pause(windows):
            workers.check()
            yield from queue.add(Passage(lines, spec, config, workers.device_type)) if lines else queue.drain()


def _ending_in_a_pause(windows: Iterable[list[str]]) -> Iterator[list[str]]:
    try:
        yield from windows
    except Exception:
        yield []  # what came before a bad line is still translated
        raise
    yield []


class _Queue:
    def __init__(self, workers: Workers) -> None:
        self._workers, self._count, self._cores = workers, workers.count, own_cores()
        self._threads = Threads(self._count, awaited=workers.are_threads)  # a process cannot give up its batch
        self._passages: deque[tuple[Passage, list[Future[Found]]]] = deque()

    def add(self, passage: Passage) -> Iterator[Results]:
        """Yields earlier results until the queue is short again."""
        workers, company = self._workers, max(min(len(passage.tasks), self._count), 1)
        takes_all_cores = workers.are_threads and (company < self._count or company == 1)
        if takes_all_cores:
            yield from self.drain()
        if takes_all_cores and company == 1:
            yield passage.hypotheses([workers.run(task, self._threads.is_closed) for task in passage.tasks])
            return
        futures = [self._threads.submit(partial(self._run, task, company)) for task in passage.tasks]
        self._passages.append((passage, futures))
        while self._passages and (takes_all_cores or self._is_full() or self._is_oldest_done()):
            yield self._take()

    def drain(self) -> Iterator[Results]:
        while self._passages:
            yield self._take()

    def close(self) -> None:
        self._threads.close()

    def _is_full(self) -> bool:
        queued = sum(len(futures) or 1 for _, futures in islice(self._passages, 1, None))
        return queued >= _QUEUED_FOR_A_WORKER * self._count

    def _is_oldest_done(self) -> bool:
        return all(future.done() for future in self._passages[0][1])

    def _take(self) -> Results:
        passage, futures = self._passages.popleft()
        while True:
            done, waiting = wait(futures, _SECONDS_BETWEEN_CHECKS, FIRST_EXCEPTION)
            self._workers.check()
            for future in done:
                future.result()  # raises what it raised
            if not waiting:
                return passage.hypotheses([future.result() for future in futures])

    def _run(self, task: Task, company: int) -> Found:
        if self._workers.are_threads:
            set_own_cores(self._cores // company)
        return self._workers.run(task, self._threads.is_closed)
