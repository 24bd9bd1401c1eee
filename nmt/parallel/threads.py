"""Background threads, and the number of intra-op (OpenMP) threads that torch gives each of them."""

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
_lock = Lock()  # guards torch's default thread count
if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class ThreadPool:
    """Unlike ThreadPoolExecutor, this accepts jobs after the main thread has ended, and drops queued jobs at exit."""

    def __init__(self, count: int) -> None:
        self._count, self._is_closed = count, Event()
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
        """Wait for the running jobs, because a job inside torch must end before the interpreter does."""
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
    """torch starts a thread per physical core. In a container, they would spend the CPU quota on spin-waiting."""
    if not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        with _lock:
            if torch.get_num_threads() > (cores := cpu_quota()):
                torch.set_num_threads(int(cores))


def get_intra_op_threads() -> int:
    """Return the number of threads that torch uses for operators called from this thread."""
    with _lock:
        return torch.get_num_threads()


def set_intra_op_threads(count: int) -> None:
    """Set it for this thread only. torch's setter also changes the default for new threads, so restore that."""

    def in_new_thread(job: Callable[[], Result]) -> Result:
        results: list[Result] = []
        (thread := Thread(target=lambda: results.append(job()))).start()
        thread.join()
        return results[0]

    if get_intra_op_threads() != count:
        release_openmp_threads()
        with _lock:
            default = in_new_thread(torch.get_num_threads)
            torch.set_num_threads(count)
            in_new_thread(lambda: torch.set_num_threads(default))


def release_openmp_threads() -> None:
    """End this thread's OpenMP team. It restarts on demand.

    Once a process has more OpenMP threads than cores, even idle ones, libgomp sleeps at each barrier instead of
    spinning. Translating a single sentence then takes five times as long.
    """
    if pause := _openmp_pause():
        pause(_OMP_PAUSE_SOFT)


@cache
def _openmp_pause() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
