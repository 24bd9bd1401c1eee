"""Finding the cues of SRT and WebVTT files. The usual libraries give no offsets, and rewrite what they read."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nmt.documents.units import ParseError

_LINE = re.compile(r"(?:(?<=\n)|(?<=\r)(?!\n)|\A)[^\r\n]*+")
_TIME = r"((?:\d{1,9}+[:.,] ?){1,3}\d{1,9}+)"
_TIMING = re.compile(rf"[\s\ufeff]*+-?{_TIME}\s*+-+ ?>\s*+-?{_TIME}(?!\S)")
_BROKEN_TIMING = re.compile(r"\s*+\d++[:.,]\d.*-->|\s*+-->\s*+\d++:")
_NUMBER = re.compile(r"[\s\ufeff]*+\d++\s*+")
_VTT_BLOCK = re.compile(r"(?:NOTE|STYLE|REGION)(?!\S)")
_NO_TIMING = "expected a cue's timing line, such as 00:00:01{0}000 --> 00:00:02{0}500"


class Cue(NamedTuple):
    start: int  # of its text in the file
    end: int
    shown: float  # in seconds
    hidden: float


class _Line(NamedTuple):
    number: int
    start: int
    text: str


def read_srt(text: str) -> list[Cue]:
    cues = []
    for timing, lines in _sections(text, ","):
        for previous, line in zip([None, *lines], lines, strict=False):
            # Text may follow a blank line, but a number there starts a cue.
            is_number = previous and not previous.text.strip() and _NUMBER.fullmatch(line.text)
            if (is_number and line is not lines[-1]) or (not timing and line.text.strip()):
                raise ParseError(line.number + bool(_NUMBER.fullmatch(line.text)), _NO_TIMING.format(","))
        cues += _cue(timing, lines)
    return cues


def read_vtt(text: str) -> list[Cue]:
    if not re.match(r"\s*+WEBVTT(?!\S)", text, re.IGNORECASE):
        raise ParseError(1, "a WebVTT file must start with WEBVTT")
    cues = []
    for timing, lines in _sections(text, "."):
        if not timing:
            continue  # the header, and the blocks before the first cue
        size = len(lines)
        for index, (previous, line) in enumerate(zip(lines, lines[1:], strict=False)):  # noqa: RUF007
            if not previous.text.strip() and _VTT_BLOCK.match(line.text):
                size = min(size, index)
            elif not previous.text and line.text.strip():
                raise ParseError(line.number, _NO_TIMING.format("."))
        cues += _cue(timing, lines[:size])
    return cues


def _sections(text: str, decimal_mark: str) -> Iterator[tuple[re.Match[str] | None, list[_Line]]]:
    """Yield each timing line and the lines up to the next cue's identifier. First come those before any cue."""
    timing, lines = None, list[_Line]()
    for number, line in enumerate(_LINE.finditer(text), 1):
        if "\0" in line[0]:
            raise ParseError(number, "this is not text, since it has a NUL character; save the file as UTF-8")
        if following := _TIMING.match(line[0]):
            starts_block = decimal_mark == "." and len(lines) > 1 and not lines[-2].text.strip()
            has_identifier = lines and (starts_block or _NUMBER.fullmatch(lines[-1].text))
            yield timing, lines[:-1] if has_identifier else lines
            timing, lines = following, []
        elif _BROKEN_TIMING.match(line[0]):
            raise ParseError(number, _NO_TIMING.format(decimal_mark))
        else:
            lines.append(_Line(number, line.start(), line[0]))
    yield timing, lines


def _cue(timing: re.Match[str] | None, lines: list[_Line]) -> list[Cue]:
    """The cue, if it has any text."""
    if not (timing and (lines := [line for line in lines if line.text.strip()])):
        return []
    return [Cue(lines[0].start, lines[-1].start + len(lines[-1].text), _seconds(timing[1]), _seconds(timing[2]))]


def _seconds(time: str) -> float:
    fields = re.split(r"[:.,] ?", time)
    fraction = fields.pop() if len(fields) == 4 or re.search("[.,]", time) else "0"
    return sum(int(field) * 60**power for power, field in enumerate(reversed(fields))) + float(f"0.{fraction}")
