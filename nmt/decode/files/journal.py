"""The saved work of an unfinished output, from which a killed run resumes.

The journal is an append-only file with a line of JSON for the fingerprint, and then one for each window. Each line has
a checksum, so whatever a crash or a full disk leaves at its end is dropped.
"""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from zlib import crc32

from filelock import FileLock, Timeout

from nmt.decode.files.fingerprint import Fingerprint, describe_differences
from nmt.decode.files.results import WindowResult
from nmt.errors import UserError
from nmt.io.checksums import checksum
from nmt.io.files import LOCK, catch_write_errors
from nmt.log import log

_SYNC_SECONDS = 5
_MAX_NAME_CHARACTERS = 50  # of up to 4 bytes each, and most file systems allow 255


class Journal:
    """Each fingerprint has its own file, so a run with a mistaken option does not destroy the work of the right one."""

    def __init__(self, folder: Path, output: str, files: ExitStack) -> None:
        self._folder, self._output, self._files = folder, output, files
        self._saved = sorted(folder.glob("journal-*"), key=lambda path: path.stat().st_mtime)
        self.is_empty = not self._saved
        self._header = b""  # part of each window's checksum, so that another run's window never passes
        self._synced = time.monotonic()

    def replay(self, fingerprint: Fingerprint) -> Iterator[tuple[WindowResult, float]]:
        """Yield what was saved for this fingerprint. It must end before `append` is called."""
        path = self._folder / f"journal-{crc32(json.dumps(fingerprint, sort_keys=True).encode()):08x}"
        self._file: IO[bytes] = self._files.enter_context(path.open("a+b"))
        self._file.seek(0)
        if self._decode(header := self._file.readline()) != fingerprint:
            if self._saved:
                with (path if header else self._saved[-1]).open("rb") as other:
                    saved = self._decode(other.readline())
                reason = (saved and describe_differences(saved, fingerprint)) or "it is damaged"
                log.warning(f"Starting {self._output} afresh, without the saved work: {reason}.")
            self._file.truncate(self._file.seek(0))
            self._header = self._write(fingerprint)
            return
        self._header, next_line, end = header, 1, len(header)
        while entry := self._decode(self._file.readline()):
            if (result := WindowResult(*entry["result"])).first_line != next_line:
                break
            next_line, end = result.next_line, self._file.tell()
            yield result, entry["seconds"]
        self._file.truncate(self._file.seek(end))

    def append(self, result: WindowResult, seconds: float) -> None:
        """`seconds` is the time that the output has taken so far."""
        self._write({"result": result, "seconds": seconds})
        self.is_empty = False
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def _write(self, entry: Any) -> bytes:
        self._file.write(line := self._line(json.dumps(entry, ensure_ascii=False).encode()))
        self._file.flush()
        return line

    def _line(self, content: bytes) -> bytes:
        return b"%s %s\n" % (checksum([self._header, content]).encode(), content)

    def _decode(self, line: bytes) -> Any:
        content = line.partition(b" ")[2][:-1]
        return json.loads(content) if line == self._line(content) else None


@contextmanager
def open_journal(output: str) -> Iterator[Journal]:
    """Lock and open the journal beside `output`. It is deleted unless the block fails and leaves work in it."""
    path = Path(os.path.realpath(output))
    folder = path.with_name(f".nmt-resume-{path.name[:_MAX_NAME_CHARACTERS]}-{crc32(os.fsencode(path.name)):08x}")
    with catch_write_errors(output), ExitStack() as stack:
        folder.mkdir(exist_ok=True)
        try:
            stack.enter_context(FileLock(folder / LOCK).acquire(blocking=False))
        except Timeout:
            raise UserError(f"another run is writing {output}; wait for it, or choose another output") from None
        except (OSError, NotImplementedError):  # without locks, the checksums still keep two runs' work apart
            pass
        journal, is_complete = Journal(folder, output, stack), False
        try:
            yield journal
            is_complete = True
        finally:
            if is_complete or journal.is_empty:
                with suppress(OSError):  # a full disk fails again
                    stack.close()  # first, because Windows and NFS cannot delete an open file
                shutil.rmtree(folder, ignore_errors=True)
