"""Notes and progress for the user, on stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from nmt.streams import reopen_closed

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
OF_THIS_RANK = {"is_of_this_rank": True}  # a warning's `extra`, where the first rank may have no cause to give it


def progress_bar(is_shown: bool) -> tqdm:
    """For a share from 0 to 1, and a line of status. It is disabled unless stderr is a terminal."""
    layout, is_shown = "{percentage:3.0f}%|{bar}| {desc}", is_shown and sys.stderr.isatty()
    return tqdm(total=1, bar_format=layout, dynamic_ncols=True, miniters=0, disable=not is_shown)


@contextmanager
def silenced() -> Iterator[None]:
    """For ranks that would only repeat the first one's notes. Errors still pass, and so does `OF_THIS_RANK`."""

    def passes(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or OF_THIS_RANK.keys() <= vars(record).keys()

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)
