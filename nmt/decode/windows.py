"""Cutting a stream of lines into windows. Lines are sorted inside a window, so its size bounds memory and delay."""

import threading
from collections.abc import Iterable, Iterator

WINDOW_LINES = 4096
_WINDOW_CHARACTERS = 1_000_000
_PATIENCE_SECONDS = 0.02  # how long a first line waits for company
_SECONDS_BETWEEN_PAUSES = 0.5


class _Window:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._characters = 0

    def add(self, line: str) -> None:
        self.lines.append(line)
        self._characters += len(line)

    def is_full(self) -> bool:
        return len(self.lines) >= WINDOW_LINES or self._characters >= _WINDOW_CHARACTERS

    def take(self) -> list[str]:
        lines, self.lines, self._characters = self.lines, [], 0
        return lines


def full_windows(lines: Iterable[str]) -> Iterator[list[str]]:
    window = _Window()
    for line in lines:
        window.add(line)
        if window.is_full():
            yield window.take()
    if window.lines:
        yield window.take()


def prompt_windows(lines: Iterable[str]) -> Iterator[list[str]]:
    """For pipes: a window is whatever has arrived. A thread fills the next one while this one is translated.

    An empty window is a pause. One comes at once when no line is waiting, and more while that lasts.
    """
    window, changed = _Window(), threading.Condition()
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
    arrived: list[str] = []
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
