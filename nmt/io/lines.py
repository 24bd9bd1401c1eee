"""The line reader for all user files: decompression, decoding, line endings and size limits."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, tee, zip_longest
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from nmt.errors import UserError
from nmt.io.xml.parser import xml_encoding
from nmt.log import log

STANDARD_STREAM = "-"
MAX_LINE_BYTES = 1_000_000
_ENCODING_HINT = (
    ", or set the encoding option, which applies to all input files "
    "(as in encoding=latin-1, encoding=utf-16-le, or data.encoding=utf-16 for training)"
)
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_HIGH_BYTES = re.compile(r"[\x00-\x08\x0e]+")  # the high bytes of letters in UTF-16 and UTF-32
# A decoder that raises loses the valid lines of its block, so mark bad bytes with a lone surrogate, which text lacks.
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
    """False for pipes, which can be read only once."""
    return path != STANDARD_STREAM and Path(path).is_file()


def check_standard_input(inputs: Sequence[tuple[str, str]]) -> None:
    """At most one of these (option, path) may read it."""
    piped = [option for option, path in inputs if path == STANDARD_STREAM]
    if len(piped) > 1:
        raise UserError(f"{piped[0]} and {piped[1]} cannot both be standard input; give a file for one of them")


def check_line_size(line: str, name: str, number: int) -> None:
    if len(line) > MAX_LINE_BYTES // 4 and len(line.encode(errors="replace")) > MAX_LINE_BYTES:
        raise UserError(f"{name}, line {number} is over 1 MB; put each sentence on a line of its own")


def trim_line(line: str) -> str:
    """Strip the line ending and a BOM, which can start any line of concatenated files."""
    return line.removesuffix("\n").removesuffix("\r").removeprefix("\ufeff")


def read_lines(
    path: str,
    encoding: str = "utf-8",
    *,
    has_encoding_option: bool = True,
    is_strict: bool = True,
    cuts_long_lines: bool = False,
) -> Iterator[str]:
    """Read the lines of a file or pipe, plain or compressed. Only LF ends a line. CRLF and a BOM are stripped.

    Invalid bytes raise an EncodingError if `is_strict`, and become UNDECODABLE otherwise. A line of over 1 MB is an
    error too, but with `cuts_long_lines`, one that could be so long is cut, and ends in UNDECODABLE.
    """
    # Open now, not at the first line: one program may write to several pipes, and blocks until all are open.
    hint = _ENCODING_HINT * has_encoding_option
    return _decode_lines(open_raw(path), display_name(path), encoding, hint, is_strict, cuts_long_lines)


def read_text(path: str, encoding: str, max_bytes: int, is_xml: bool = False) -> str:
    """Read a whole file or pipe, plain or compressed, with its own line endings and any BOM.

    XML gives its own encoding, unless another than UTF-8 is asked for.
    """
    name = display_name(path)
    with open_binary(path) as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise UserError(f"{name} is over {max_bytes // 10**6} MB, which is too large to read whole; split it")
    if is_xml and encoding == "utf-8":
        encoding = xml_encoding(content, name)
    try:
        text = content.decode(encoding, MARK_UNDECODABLE)
    except LookupError:
        raise _unknown_encoding(encoding) from None
    if looks_like_utf16(text[:1000], 1):
        raise _encoding_error(name, encoding, _ENCODING_HINT, 1, _looks_wider(encoding))
    if UNDECODABLE in text:
        raise _encoding_error(name, encoding, _ENCODING_HINT, text.count("\n", 0, text.index(UNDECODABLE)) + 1)
    return "\ufeff" + text.removeprefix("\ufeff") if content.startswith(_BOMS) else text  # some decoders drop it


@contextmanager
def open_binary(path: str) -> Iterator[BinaryIO]:
    """Open a file or pipe, and decompress it if necessary."""
    with open_raw(path) as source, _catch_read_errors(display_name(path)), xopen(source, "rb", threads=0) as file:
        yield file


def looks_like_utf16(line: str, number: int) -> bool:
    """Detect UTF-16 without a BOM, which is often valid UTF-8 with a control character beside each letter and LF."""
    runs = len(_HIGH_BYTES.findall(line[:1000]))
    has_wide_end = (number == 2 and line.startswith("\0")) or (line.endswith("\0\n") and "\0 " in line)
    return has_wide_end or (runs > 1 and 5 * runs >= len(line[:1000]))


def read_numbered_lines(path: str, encoding: str, *, is_strict: bool = True) -> Iterator[tuple[int, str]]:
    """Yield the non-blank lines with their line numbers."""
    for number, line in enumerate(read_lines(path, encoding, is_strict=is_strict), 1):
        if "\r" in line.strip():
            raise UserError(f"{display_name(path)} ends its lines with CR alone; save it with LF or CRLF")
        if line.strip():
            yield number, line


def peek(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Return the first two non-blank lines, for format detection, and an iterator over all the lines."""
    ahead, lines = tee(lines)
    return list(islice(filter(str.strip, ahead), 2)), lines


def zip_lines(files: Sequence[Iterator[str]], paths: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Zip line-aligned files. Past the end of the shortest, blank lines are ignored and text is an error."""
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


def open_raw(path: str) -> BinaryIO:
    """Open a file or pipe, without decompressing it."""
    with _catch_read_errors(display_name(path)):
        return open(0, "rb", closefd=False) if path == STANDARD_STREAM else Path(path).open("rb")


@contextmanager
def _catch_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, UnicodeError, LookupError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise UserError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _decode_lines(
    source: BinaryIO, name: str, encoding: str, encoding_hint: str, is_strict: bool, cuts_long_lines: bool
) -> Iterator[str]:
    encoding_error, number = partial(_encoding_error, name, encoding, encoding_hint), 0
    try:
        with (
            source,
            _catch_read_errors(name),
            xopen(source, "rt", encoding=encoding, errors=MARK_UNDECODABLE, newline="\n", threads=0) as file,
        ):
            while line := file.readline(MAX_LINE_BYTES + len("\ufeff\r\n")):
                number += 1
                if number < 3 and looks_like_utf16(line, number):
                    raise encoding_error(number, _looks_wider(encoding))
                if UNDECODABLE in line and is_strict:
                    raise encoding_error(number)
                if number == 1 and not line.endswith("\n") and "\r" in line.strip():
                    log.warning(f"{name} is a single line, because its rows end in CR alone; save it with LF or CRLF.")
                if cuts_long_lines and len(line) > MAX_LINE_BYTES // 4:
                    rest, line = line, line[: MAX_LINE_BYTES // 4 - 1] + UNDECODABLE
                    while rest and not rest.endswith("\n"):
                        rest = file.readline(MAX_LINE_BYTES)
                line = trim_line(line)
                check_line_size(line, name, number)
                yield line
    except UnicodeError:  # the UTF-16 decoder requires a BOM
        raise encoding_error(number + 1, " with a byte order mark") from None
    except LookupError:
        raise _unknown_encoding(encoding) from None


def _encoding_error(name: str, encoding: str, hint: str, number: int, detail: str = "") -> EncodingError:
    return EncodingError(f"{name}, line {number} is not {encoding} text{detail}; save it as UTF-8{hint}")


def _looks_wider(encoding: str) -> str:
    """Read as UTF-16, UTF-32 has the same control characters as UTF-16 has when it is read as UTF-8."""
    return f", and looks like UTF-{32 if codecs.lookup(encoding).name.startswith('utf-16') else 16}"


def _unknown_encoding(encoding: str) -> UserError:
    return UserError(f"unknown encoding {encoding!r}; use a name such as utf-8, utf-16 or latin-1")
