"""The one place where users' files become lines of text."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, tee, zip_longest
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from nmt.errors import UserError
from nmt.log import log

STANDARD_STREAM = "-"
MAX_LINE_BYTES = 1_000_000
_SET_ENCODING = (
    ", or set the encoding key for all the files that are read "
    "(as in encoding=latin-1, encoding=utf-16-le, or data.encoding=utf-16 for training)"
)
_HIGH_BYTES = re.compile(r"[\x00-\x08\x0e]+")  # of UTF-16's and UTF-32's alphabets
# A decoder that raises takes with it the sound lines of its block. No decoder gives half a surrogate pair by itself.
UNDECODABLE = "\udfff"
MARK_UNDECODABLE = "nmt.mark"
codecs.register_error(MARK_UNDECODABLE, lambda error: (UNDECODABLE, error.end))


class EncodingError(UserError):
    """A file is not text in the encoding that it is read with."""


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_STREAM else str(path)


def input_exists(path: str) -> bool:
    return path == STANDARD_STREAM or Path(path).exists()


def is_rereadable(path: str) -> bool:
    """False for pipes, which give their content only once."""
    return path != STANDARD_STREAM and Path(path).is_file()


def check_line_size(line: str, place: str, number: int) -> None:
    if len(line) > MAX_LINE_BYTES // 4 and len(line.encode(errors="replace")) > MAX_LINE_BYTES:
        raise UserError(f"{place}, line {number} is over 1 MB; put each sentence on a line of its own")


def trim_line(line: str) -> str:
    """A BOM starts a later line too, where files were concatenated."""
    return line.removesuffix("\n").removesuffix("\r").removeprefix("\ufeff")


def read_lines(
    path: str, encoding: str = "utf-8", *, has_encoding_key: bool = True, is_strict: bool = True
) -> Iterator[str]:
    """The lines of a file or pipe, plain or compressed. Only LF ends a line; CRLF and a BOM are taken off.

    Unless `is_strict`, bytes that are not text become UNDECODABLE.
    """
    # Opened at once, not at the first line: one program may be filling several pipes, and waits for them all.
    return _decode_lines(_open(path), display_name(path), encoding, _SET_ENCODING * has_encoding_key, is_strict)


@contextmanager
def open_binary(path: str) -> Iterator[BinaryIO]:
    """The bytes of a file or pipe, plain or compressed."""
    with _open(path) as source, _reading(display_name(path)), xopen(source, "rb", threads=0) as file:
        yield file


def _open(path: str) -> BinaryIO:
    with _reading(display_name(path)):
        return open(0, "rb", closefd=False) if path == STANDARD_STREAM else Path(path).open("rb")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, UnicodeError, LookupError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise UserError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _decode_lines(source: BinaryIO, name: str, encoding: str, other_cure: str, is_strict: bool) -> Iterator[str]:
    def refusal(number: int, hint: str = "") -> EncodingError:
        return EncodingError(f"{name}, line {number} is not {encoding} text{hint}; save it as UTF-8{other_cure}")

    number = 0
    try:
        with (
            source,
            _reading(name),
            xopen(source, "rt", encoding=encoding, errors=MARK_UNDECODABLE, newline="\n", threads=0) as file,
        ):
            while line := file.readline(MAX_LINE_BYTES + len("\ufeff\r\n")):
                number += 1
                if number < 3 and looks_like_utf16(line, number):
                    raise refusal(number, ", and looks like UTF-16")
                if UNDECODABLE in line and is_strict:
                    raise refusal(number)
                if number == 1 and not line.endswith("\n") and "\r" in line.strip():
                    log.warning(f"{name} is a single line, because its rows end in CR alone; save it with LF or CRLF.")
                line = trim_line(line)
                check_line_size(line, name, number)
                yield line
    except UnicodeError:  # UTF-16's decoder wants a byte order mark
        raise refusal(number + 1, " with a byte order mark") from None
    except LookupError:
        raise UserError(f"unknown encoding {encoding!r}; use a name such as utf-8, utf-16 or latin-1") from None


def looks_like_utf16(line: str, number: int) -> bool:
    """Without a byte order mark it is often valid UTF-8, with a control character beside each letter and each LF."""
    runs = len(_HIGH_BYTES.findall(line[:1000]))
    has_wide_end = (number == 2 and line.startswith("\0")) or (line.endswith("\0\n") and "\0 " in line)
    return has_wide_end or (runs > 1 and 5 * runs >= len(line[:1000]))


def read_numbered_lines(path: str, encoding: str, *, is_strict: bool = True) -> Iterator[tuple[int, str]]:
    """For files of one record a line: the lines that are not blank, with their numbers."""
    for number, line in enumerate(read_lines(path, encoding, is_strict=is_strict), 1):
        if "\r" in line.strip():
            raise UserError(f"{display_name(path)} ends its lines with CR alone; save it with LF or CRLF")
        if line.strip():
            yield number, line


def peek(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """The first two lines that are not blank, which tell a file's format, and then all its lines."""
    ahead, lines = tee(lines)
    return list(islice(filter(str.strip, ahead), 2)), lines


def read_aligned(paths: Sequence[str], encoding: str = "utf-8") -> Iterator[tuple[str, ...]]:
    yield from zip_lines([read_lines(path, encoding) for path in paths], paths)


def zip_lines(files: Sequence[Iterator[str]], paths: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Line n of every file, for each n. Blank lines past the end of the shortest file are passed over."""
    rows = zip_longest(*files)
    for number, row in enumerate(rows):
        if None not in row:
            yield row
            continue
        counts, has_text = [number] * len(paths), False
        while row:
            counts = [count + (line is not None) for count, line in zip(counts, row, strict=True)]
            has_text = has_text or any(line and line.strip() for line in row)
            row = next(rows, ())
        if has_text:
            sizes = ", ".join(f"{display_name(path)} has {n}" for path, n in zip(paths, counts, strict=True))
            raise UserError(f"the files must have the same number of lines, but {sizes}")
