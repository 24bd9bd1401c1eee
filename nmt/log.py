"""The logger and the progress bar, which write to stderr."""

import io
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from tqdm import tqdm

# Input and output are opened the wrong way round, so that using them still fails. Messages are just dropped.
_STREAMS = {"stdin": (0, os.O_WRONLY, "r"), "stdout": (1, os.O_RDONLY, "w"), "stderr": (2, os.O_WRONLY, "w")}


def reopen_closed(*names: str) -> None:
    """Reopen closed standard streams (as after `2>&-`) on the null device, so that no file takes their descriptors."""
    for name in names:
        descriptor, flags, _ = _STREAMS[name]
        try:
            os.fstat(descriptor)
        except OSError:
            if (opened := os.open(os.devnull, flags)) != descriptor:
                os.dup2(opened, descriptor)
                os.close(opened)
            os.set_inheritable(descriptor, True)
    for name in names:
        if getattr(sys, name) is None:  # not on the descriptor, which one of the program's files may have taken
            _, flags, mode = _STREAMS[name]
            file = io.FileIO(os.open(os.devnull, flags), mode)
            setattr(sys, name, io.TextIOWrapper(file, "utf-8", "replace", write_through=True))


reopen_closed("stderr")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:  # else the program has set up logging, and gets the record there
            with suppress(OSError, ValueError):  # a run must go on, and save, when its log's reader has gone
                tqdm.write(self.format(record), file=sys.stderr)


log = logging.getLogger("nmt")
log.addHandler(_AboveProgressBar())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
ANY_RANK = {"any_rank": True}  # a warning's `extra`, if rank 0 may not log the same one


def progress_bar(enabled: bool) -> tqdm:
    """A bar from 0 to 1, with a status line. It is disabled unless stderr is a terminal."""
    layout, enabled = "{percentage:3.0f}%|{bar}| {desc}", enabled and sys.stderr.isatty()
    return tqdm(total=1, bar_format=layout, dynamic_ncols=True, miniters=0, disable=not enabled)


def format_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Align the rows under a header of their keys. The first column is text, and the others are numbers."""
    columns = {name: name for row in rows for name in row}
    table = [[row.get(name, "-") for name in columns] for row in (columns, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in table)


@contextmanager
def errors_only() -> Iterator[None]:
    """Drop all records but errors and those marked `ANY_RANK`, so that other ranks do not repeat rank 0's log."""

    def passes(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or ANY_RANK.keys() <= vars(record).keys()

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)
