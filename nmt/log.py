"""Notes and progress for the user, on stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:  # else the program has set up logging, and gets the record there
            with suppress(OSError):  # a run must go on, and save, when its log's reader has gone
                tqdm.write(self.format(record), file=sys.stderr)


log = logging.getLogger("nmt")
log.addHandler(_AboveProgressBar())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextmanager
def silenced() -> Iterator[None]:
    """For ranks that would only repeat the first one's notes. Errors still pass."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
