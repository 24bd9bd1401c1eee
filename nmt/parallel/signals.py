"""Holding back Ctrl-C, SIGTERM and a hang-up until the run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def deferred_signals(only_first: bool = True) -> Iterator[list[int]]:
    """Yields a list that gets the signals held back. The first is delivered when the block ends."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()  # only there can handlers be set
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS if in_main_thread}
    handlers = {number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if only_first:
            restore()

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
