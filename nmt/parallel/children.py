"""Child processes that never outlive their parent.

A child is a fresh interpreter, which CUDA requires. Unlike multiprocessing's spawn, it does not import the user's
script again: whatever it needs from the script, such as a model class, is sent by value with cloudpickle.
"""

import io
import logging
import marshal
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
from types import CodeType
from typing import TYPE_CHECKING, Any

import cloudpickle

from nmt.errors import UserError
from nmt.log import log

if TYPE_CHECKING:
    import torch

CAN_START_CHILDREN = hasattr(signal, "SIGHUP") and hasattr(signal, "pthread_sigmask")  # not on Windows
_EXIT_DELAY_SECONDS = 0.25  # between a process's sockets closing, which peers notice, and its exit status


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """cloudpickle drops the file names of a script's code, which a child's tracebacks should show."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class ChildProcess:
    """The first message is a function that returns a handler. Each later message is an argument to that handler."""

    def __init__(self, name: str, threads: int, warnings: dict[str, str] | None = None) -> None:
        """`warnings` maps each warning to the first child that logged it. Children share it to avoid repeats."""
        self.name, self._warnings = name, {} if warnings is None else warnings
        self._connection, child_end = Pipe()
        env = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        env.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP warns about flags that users cannot set
        env["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        command = [sys.executable, "-P", "-m", "nmt.parallel.child_main", str(child_end.fileno()), str(os.getpid())]
        # The child inherits the mask. A terminal signals the whole process group, but only the parent should react.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[child_end.fileno()], env=env)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            child_end.close()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Any) -> None:
        try:
            _Pickler(payload := io.BytesIO()).dump(message)
        except (TypeError, PicklingError) as error:
            raise UserError(
                f"cannot send the model's class or the optimizer to {self.name}: {error}; define it in a module, or "
                "set devices=1"
            ) from None
        with suppress(ConnectionError):  # the child has died, which `result` reports
            self._connection.send_bytes(payload.getvalue())

    def result(self) -> Any:
        """Wait for the result of the last message, or raise the child's exception."""
        while not (values := self.read()):
            pass
        return values[0]

    def read(self) -> list[Any]:
        """Receive one message. Return a result in a list, or log a forwarded log record and return []."""
        try:
            kind, payload = self._connection.recv()
        except (EOFError, OSError):
            self._process.wait()
            raise self.exit_error() from None
        if kind == "error":
            if isinstance(payload, UserError):
                raise UserError(f"{self.name}: {payload}")
            payload.add_note(f"Raised in {self.name}.")
            raise payload
        if kind == "value":
            return [payload]
        level, text = payload
        if level != logging.WARNING or self._warnings.setdefault(text, self.name) == self.name:
            log.log(level, text)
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
        """The connection stays open, so that a thread that is reading it gets EOF."""
        self._process.kill()
        self._process.wait()


@contextmanager
def spawn_children(role: str, devices: Sequence["torch.device"]) -> Iterator[list[ChildProcess]]:
    """Start a child for each device, and divide this process's CPU threads evenly among them."""
    import torch  # late, so that nmt-clean does not wait for it

    threads, children = max(torch.get_num_threads() // len(devices), 1), []
    warnings: dict[str, str] = {}
    with ExitStack() as stack:
        for index, device in enumerate(devices):
            children.append(ChildProcess(f"{role} {index} ({device})", threads, warnings))
            stack.callback(children[-1].kill)
        yield children


def wait_for_results(children: Sequence[ChildProcess], signals: Sequence[int] = ()) -> None:
    """Wait until all children have replied or one has failed. Send them SIGTERM once `signals` is not empty."""
    pending, is_stopping = set(children), False
    while pending:
        if signals and not is_stopping:
            is_stopping = True
            for child in pending:
                child.terminate()
        try:
            pending -= {child for child in wait(pending, timeout=0.1) if child.read()}  # type: ignore
        except RuntimeError:
            # When a rank dies, the others' collectives fail. Report the death, which is the root cause.
            time.sleep(_EXIT_DELAY_SECONDS)
            if dead := next((child for child in children if child.is_dead), None):
                raise dead.exit_error() from None
            raise
