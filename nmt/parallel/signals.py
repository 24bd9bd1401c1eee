"""Deferring Ctrl-C, SIGTERM and SIGHUP until the run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def deferred_signals(only_first: bool = True) -> Iterator[list[int]]:
    """Yield the list of deferred signals, and deliver the first when the block ends."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()  # no other can set handlers
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS if in_main_thread}
    handlers = {number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if only_first:
            restore()

    for number in handlers:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
