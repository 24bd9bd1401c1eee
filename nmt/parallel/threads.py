"""Threads that work in the background, and how many cores torch gives each."""

import atexit
import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from threading import Event, Lock, Thread, current_thread
from typing import Any, TypeVar

import torch

from nmt.cgroups import cpu_quota

Result = TypeVar("Result")

_OMP_PAUSE_SOFT = 1
_default_is_borrowed = Lock()
if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(
        before=_default_is_borrowed.acquire,
        after_in_parent=_default_is_borrowed.release,
        after_in_child=_default_is_borrowed.release,
    )


class ThreadPool:
    """A pool. Unlike ThreadPoolExecutor, it takes work after the main thread has ended, and drops it at exit."""

    def __init__(self, count: int) -> None:
        self._is_closed = Event()
        self._count = count
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[Thread] = []

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        if not self._threads:
            atexit.register(self.close)
        if len(self._threads) < self._count:
            (thread := Thread(target=self._work, daemon=True)).start()
            self._threads.append(thread)
        future: Future[Result] = Future()
        self._jobs.put((future, job))
        return future

    def close(self) -> None:
        """Waits for running jobs, since those in torch must end before Python does."""
        self._is_closed.set()
        threads, self._threads = self._threads, []
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            if thread is not current_thread():  # the garbage collector may call from any thread
                thread.join()
        atexit.unregister(self.close)

    def _work(self) -> None:
        while (entry := self._jobs.get()) and not self._is_closed.is_set():
            future, job = entry
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


def apply_cpu_quota() -> None:
    """torch starts a thread for each of the machine's cores, and those would spend a container's quota on waiting."""
    if not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        with _default_is_borrowed:
            if torch.get_num_threads() > (cores := cpu_quota()):
                torch.set_num_threads(int(cores))


def get_intra_op_threads() -> int:
    """How many threads torch computes with, when it is called from this one."""
    with _default_is_borrowed:
        return torch.get_num_threads()


def set_intra_op_threads(count: int) -> None:
    """For this thread alone. torch's setter also sets what new threads start with, so a new thread puts that back."""

    def elsewhere(job: Callable[[], Result]) -> Result:
        results: list[Result] = []
        (thread := Thread(target=lambda: results.append(job()))).start()
        thread.join()
        return results[0]

    if get_intra_op_threads() != count:
        release_openmp_threads()
        with _default_is_borrowed:
            default = elsewhere(torch.get_num_threads)
            torch.set_num_threads(count)
            elsewhere(lambda: torch.set_num_threads(default))


def release_openmp_threads() -> None:
    """Ends the OpenMP threads that work for this one. They start again when it next needs them.

    Once a process has more of them than cores, even idle ones, GNU's sleep at every barrier in place of spinning.
    A lone sentence then takes five times as long.
    """
    if pause := _openmp_pause():
        pause(_OMP_PAUSE_SOFT)


@cache
def _openmp_pause() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
