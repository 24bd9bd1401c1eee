"""The cues that srt and webvtt-py read, with their offsets, since both libraries reformat what they save."""

import re
from collections.abc import Iterable
from itertools import groupby, islice
from typing import NamedTuple

import srt
import webvtt

from nmt.documents.formats.common import Line, line_number, split_lines
from nmt.documents.units import ParseError

_LIKE_A_TIMING = re.compile(r"-?\d++[:.,，．。：]\d.*-[ -] *+>|.*-->\s*+\d++:")
# WebVTT reads a line of spaces as part of a block, though Netflix's files end blocks with one.
_SPACES_BEFORE_BLOCK = re.compile(r"^[ \t]++(?=\n(?:NOTE\s|(?:\S++\n)?.*-->))", re.MULTILINE)
_NO_TIMING = "expected a cue after a blank line, with a timing line such as 00:00:01{0}000 --> 00:00:02{0}500"


class Cue(NamedTuple):
    start: int  # of its text in the file
    end: int
    shown: float  # in seconds
    hidden: float


def read_srt(text: str) -> list[Cue]:
    # Long runs of blank lines are left out, since srt would take quadratic time on them.
    runs = groupby(split_lines(text), lambda line: bool(line.text))
    lines = [line for has_text, run in runs for line in islice(run, None if has_text else 2)]
    # Long numbers are cut short, since srt would take cubic time on them, or overflow.
    content = re.sub(r"(\d{9})\d++", r"\1", "\n".join(line.text for line in lines))
    try:
        cues = [(one.content, one.start.total_seconds(), one.end.total_seconds()) for one in srt.parse(content)]
    except srt.SRTParseError as error:
        fault = len(content) - len(content[error.expected_start :].lstrip("0123456789\n"))  # after any cue number
        raise ParseError(lines[line_number(content, fault) - 1].number, _NO_TIMING.format(",")) from None
    return _locate(text, lines, cues, _NO_TIMING.format(","))


def read_vtt(text: str) -> list[Cue]:
    try:
        parsed = webvtt.from_string(_SPACES_BEFORE_BLOCK.sub("", re.sub(r"\r\n?", "\n", text)))
    except webvtt.errors.MalformedFileError:
        raise ParseError(1, "a WebVTT file must start with WEBVTT") from None
    except webvtt.errors.MalformedCaptionError as error:
        raise ParseError(int(re.findall(r"\d+", str(error))[0]), _NO_TIMING.format(".")) from None
    for skipped in parsed.parse_issues:
        if "".join(skipped.lines).strip() and skipped.lines[0].strip() not in ("STYLE", "REGION"):
            raise ParseError(skipped.line, _NO_TIMING.format("."))
    cues = ((one.raw_text, one.start_in_milliseconds / 1000, one.end_in_milliseconds / 1000) for one in parsed.captions)
    return _locate(text, split_lines(text), cues, _NO_TIMING.format("."))


def _locate(text: str, lines: list[Line], cues: Iterable[tuple[str, float, float]], expected: str) -> list[Cue]:
    """Each cue's text follows the next timing line. Cues without text are left out."""
    if "\0" in text:
        raise ParseError(line_number(text, text.index("\0")), "there is a NUL character; save the file as UTF-8")
    located, timings = [], (at for at, line in enumerate(lines, 1) if _LIKE_A_TIMING.match(line.text))
    for (content, shown, hidden), timing in zip(cues, timings, strict=False):
        own = lines[timing : timing + content.count("\n") + 1] if content else []
        # srt takes a cue that it cannot read for more text of the one before.
        for index, line in enumerate(own):
            follows_number = index > 1 and own[index - 1].text.isdigit() and not own[index - 2].text
            if _LIKE_A_TIMING.match(line.text) or (follows_number and line.text):
                raise ParseError(line.number, expected)
        if own := [line for line in own if line.text]:
            located.append(Cue(own[0].start, own[-1].end, shown, hidden))
    if stray := next(timings, None):
        raise ParseError(lines[stray - 1].number, expected)
    return located
