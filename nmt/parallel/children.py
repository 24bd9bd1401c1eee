"""Processes that work for this one, and never outlive it.

A child is a fresh interpreter, which CUDA needs. Unlike one of multiprocessing's, it does not run the user's script
again: what it needs of the script, such as a model's class, is sent to it by value.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from pickle import PicklingError
from typing import Any

import cloudpickle
import torch

from nmt.errors import UserError
from nmt.log import log

CAN_START_CHILDREN = hasattr(signal, "SIGHUP") and hasattr(signal, "pthread_sigmask")  # not on Windows
_SECONDS_TO_DIE = 0.25  # from closing its sockets, which its peers notice, until its status can be read


class ChildProcess:
    """The first message is a function for it to call. Each later one is an argument for what that returned."""

    def __init__(self, name: str, threads: int, warnings: dict[str, str] | None = None) -> None:
        """Children that share `warnings` do not repeat each other's. It holds the name of the first to give each."""
        self.name, self._warnings = name, {} if warnings is None else warnings
        self._connection, theirs = Pipe()
        environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP advises on flags that our users cannot reach
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        command = [sys.executable, "-P", "-m", "nmt.parallel.child_main", str(theirs.fileno()), str(os.getpid())]
        # The child inherits the mask. A terminal's signals reach the whole group, and are the parent's to answer.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=environment
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Any) -> None:
        try:
            content = cloudpickle.dumps(message)
        except (TypeError, PicklingError) as error:
            raise UserError(
                f"cannot send the model's class to {self.name}: {error}; define it in a module, or set devices=1"
            ) from None
        with suppress(ConnectionError):  # it has died, as its answer will tell
            self._connection.send_bytes(content)

    def result(self) -> Any:
        """What the last message gave. Raises what it raised."""
        while not (values := self.read()):
            pass
        return values[0]

    def read(self) -> list[Any]:
        """Wait for the answer, and give it in a list, or else for a note, and log it."""
        try:
            kind, content = self._connection.recv()
        except (EOFError, OSError):
            self._process.wait()
            raise self.exit_error() from None
        if kind == "error":
            if isinstance(content, UserError):
                raise UserError(f"{self.name}: {content}")
            content.add_note(f"That was in {self.name}.")
            raise content
        if kind == "value":
            return [content]
        level, note = content
        if level != logging.WARNING or self._warnings.setdefault(note, self.name) == self.name:
            log.log(level, note)
        self.send(None)
        return []

    @property
    def is_dead(self) -> bool:
        return self._process.poll() is not None

    @property
    def was_terminated(self) -> bool:
        return self._process.returncode == -signal.SIGTERM

    def exit_error(self) -> UserError:
        status = self._process.returncode
        names = {-number: number.name for number in signal.Signals}
        cause = f"was killed by {names[status]}" if status in names else f"died with status {status}"
        hint = ", as when the system runs out of memory" if status == -signal.SIGKILL else ""
        return UserError(f"{self.name} {cause}{hint}")

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """The connection stays open for any thread that is reading it, which finds its end."""
        self._process.kill()
        self._process.wait()


@contextmanager
def spawn_children(role: str, devices: Sequence[torch.device]) -> Iterator[list[ChildProcess]]:
    """A child for each device, with an equal share of this process's threads."""
    threads, children = max(torch.get_num_threads() // len(devices), 1), []
    warnings: dict[str, str] = {}
    with ExitStack() as stack:
        for index, device in enumerate(devices):
            children.append(ChildProcess(f"{role} {index} ({device})", threads, warnings))
            stack.callback(children[-1].kill)
        yield children


def wait_for_results(children: Sequence[ChildProcess], stop: Sequence[int] = ()) -> None:
    """Until all have answered, or one has failed. Once `stop` holds a signal, they are sent SIGTERM."""
    working, has_asked = set(children), False
    while working:
        if stop and not has_asked:
            has_asked = True
            for child in working:
                child.terminate()
        try:
            working -= {child for child in wait(working, timeout=0.1) if child.read()}  # type: ignore
        except RuntimeError:
            # A collective fails on the living when one of them dies, and that death is the cause.
            time.sleep(_SECONDS_TO_DIE)
            if dead := next((child for child in children if child.is_dead), None):
                raise dead.exit_error() from None
            raise
