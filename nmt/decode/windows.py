"""Splitting a stream of lines into windows. A window is one request to the engine, and bounds memory and latency."""

import threading
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Generic, TypeVar

Row = TypeVar("Row", bound=Sequence[Sized])  # (line,), (line, target prefix) or (line, target), then any factors

WINDOW_LINES = 1024
_WINDOW_CHARACTERS = 1_000_000
_BATCHING_SECONDS = 0.02  # how long the first line from a pipe waits for more
_POLL_SECONDS = 0.5


class Window(list[Row]):
    first_line = 1  # its place in the input, which seeds sampling and appears in messages


class _Buffer(Generic[Row]):
    def __init__(self) -> None:
        self.rows = Window[Row]()
        self._characters = 0

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._characters += sum(map(len, row))

    def is_full(self) -> bool:
        return len(self.rows) >= WINDOW_LINES or self._characters >= _WINDOW_CHARACTERS

    def take(self) -> Window[Row]:
        rows, self.rows, self._characters = self.rows, Window(), 0
        self.rows.first_line = rows.first_line + len(rows)
        return rows


def full_windows(rows: Iterable[Row]) -> Iterator[Window[Row]]:
    buffer = _Buffer[Row]()
    for row in rows:
        buffer.add(row)
        if buffer.is_full():
            yield buffer.take()
    if buffer.rows:
        yield buffer.take()


def streaming_windows(rows: Iterable[Row]) -> Iterator[Window[Row]]:
    """For pipes: yield whatever rows have arrived, while a thread reads on.

    An empty window means that the input is idle. One is yielded as soon as no row is waiting, and then at each poll.
    """
    buffer, changed = _Buffer[Row](), threading.Condition()
    ended: list[Exception | None] = []  # gets one item when the reader ends

    def read() -> None:
        failure = None
        try:
            for row in rows:
                with changed:
                    changed.wait_for(lambda: not buffer.is_full())
                    buffer.add(row)
                    changed.notify()
        except Exception as error:
            failure = error
        with changed:
            ended.append(failure)
            changed.notify()

    threading.Thread(target=read, daemon=True).start()
    window = Window[Row]()
    while True:
        with changed:
            if changed.wait_for(lambda: buffer.rows or ended, 0 if window else _POLL_SECONDS):
                changed.wait_for(lambda: buffer.is_full() or ended, _BATCHING_SECONDS)
            window = buffer.take()
            changed.notify()
            if ended and not window:
                break
        yield window
    if ended[0]:
        raise ended[0]
