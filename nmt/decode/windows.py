"""Keeping the engines busy on a stream of windows, whose results come out in order.

Cutting a stream of lines into windows. Lines are sorted inside a window, so its size bounds memory and delay.

Correcting the corrections, until nothing changes.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Generic, TypeVar

Row = TypeVar("Row", bound=Sequence[Sized])  # a line, and the line of another file that goes with it, if any


WINDOW_LINES = 1024
_WINDOW_CHARACTERS = 1_000_000
_PATIENCE_SECONDS = 0.02  # how long a first line waits for company
_SECONDS_BETWEEN_PAUSES = 0.5


class _LineBuffer(Generic[Row]):
    def __init__(self) -> None:
        self.lines: list[Row] = []
        self._characters = 0

    def add(self, line: Row) -> None:
        self.lines.append(line)
        self._characters += sum(map(len, line))

    def is_full(self) -> bool:
        return len(self.lines) >= WINDOW_LINES or self._characters >= _WINDOW_CHARACTERS

    def take(self) -> list[Row]:
        lines, self.lines, self._characters = self.lines, [], 0
        return lines


def full_windows(lines: Iterable[Row]) -> Iterator[list[Row]]:
    window = _LineBuffer[Row]()
    for line in lines:
        window.add(line)
        if window.is_full():
            yield window.take()
    if window.lines:
        yield window.take()


def streaming_windows(lines: Iterable[Row]) -> Iterator[list[Row]]:
    """For pipes: a window is whatever has arrived. A thread fills the next one while this one is translated.

    An empty window is a pause. One comes at once when no line is waiting, and more while that lasts.
    """
    window, changed = _LineBuffer[Row](), threading.Condition()
    outcome: list[Exception | None] = []  # gets one item when reading is over

    def read() -> None:
        failure = None
        try:
            for line in lines:
                with changed:
                    changed.wait_for(lambda: not window.is_full())
                    window.add(line)
                    changed.notify()
        except Exception as error:
            failure = error
        with changed:
            outcome.append(failure)
            changed.notify()

    threading.Thread(target=read, daemon=True).start()
    arrived: list[Row] = []
    while True:
        with changed:
            if changed.wait_for(lambda: window.lines or outcome, 0 if arrived else _SECONDS_BETWEEN_PAUSES):
                changed.wait_for(lambda: window.is_full() or outcome, _PATIENCE_SECONDS)
            arrived = window.take()
            changed.notify()
            if outcome and not arrived:
                break
        yield arrived
    if outcome[0]:
        raise outcome[0]
