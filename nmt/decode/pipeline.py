"""Keeping the workers busy on a stream of windows, whose results come out in order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice
from threading import Event

import torch

from nmt.decode.config import SearchConfig
from nmt.decode.passage import Hypothesis, Passage
from nmt.decode.replica import Found, Task
from nmt.decode.workers import Workers
from nmt.models.folder import ModelSpec

_QUEUED_FOR_A_WORKER = 4  # batches, behind the oldest window: the others' work while a slow one finishes that
_SECONDS_BETWEEN_CHECKS = 0.5

Results = list[list[Hypothesis]]  # for each line of a window


def search_windows(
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
        self._workers, self._count, self._cores = workers, workers.count, torch.get_num_threads()
        self._threads, self._is_cancelled = ThreadPoolExecutor(self._count), Event()
        self._passages: deque[tuple[Passage, list[Future[Found]]]] = deque()

    def add(self, passage: Passage) -> Iterator[Results]:
        """Yields earlier results until the queue is short again."""
        workers, company = self._workers, max(min(len(passage.tasks), self._count), 1)
        takes_all_cores = workers.are_threads and (company < self._count or company == 1)
        if takes_all_cores:
            yield from self.drain()
        if takes_all_cores and company == 1:
            yield passage.hypotheses([workers.run(task, self._is_cancelled) for task in passage.tasks])
            return
        self._passages.append((passage, [self._threads.submit(self._run, task, company) for task in passage.tasks]))
        while self._passages and (takes_all_cores or self._is_full() or all(f.done() for f in self._passages[0][1])):
            yield self._take()

    def drain(self) -> Iterator[Results]:
        while self._passages:
            yield self._take()

    def close(self) -> None:
        """A process cannot be told to give up its batch, and is not waited for."""
        self._is_cancelled.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _is_full(self) -> bool:
        queued = sum(len(futures) or 1 for _, futures in islice(self._passages, 1, None))
        return queued >= _QUEUED_FOR_A_WORKER * self._count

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
        if not self._workers.are_threads:
            return self._workers.run(task, self._is_cancelled)
        # The count is this thread's own once torch has been asked for it. It is also the default for new threads.
        torch.get_num_threads()
        torch.set_num_threads(self._cores // company)
        try:
            return self._workers.run(task, self._is_cancelled)
        finally:
            torch.set_num_threads(self._cores)
