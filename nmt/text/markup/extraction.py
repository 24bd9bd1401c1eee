"""Taking the inline tags out of a text."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from nmt.text.protected import TAG, Span, find_spans
from nmt.text.sentences import Range

BLOCK_NAMES = "p|div|li|[ou]l|h[1-6r]|t[dhr]|d[dt]|title|option|button|label|blockquote|(?:fig)?caption"
_SEPARATES_WORDS = re.compile(f"br|{BLOCK_NAMES}")
_VOID = ("br", "hr", "wbr", "img", "input", "script", "style")  # a script's span includes its end tag
_NEVER_A_WORD = re.compile(r"w?br|hr|[be]x|[se]c|\d+|script|style|")
_ONE_TAG = re.compile(r"</?[\w:.-]+(?:\s[^<>]*)?/?>")
_CLOSED_NAME = re.compile(r"</([\w:.-]+)")
_FOOTNOTE_MARK = re.compile(r"\[?[\d*†‡]{1,4}\]?")
_AFTER_A_WORD = re.compile(r"(?<=\w)|(?<=[^\W\d][.,;:])")


class Tag(NamedTuple):
    offset: int  # in the plain text, or for `find_tags`, in the line
    text: str
    kind: Literal["open", "close", "empty"]
    name: str = ""
    width: int = 0  # 1 if the plain text has a space in its place, as for <br>
    padding: str = ""  # a space before it, which the plain text lacks


@dataclass(frozen=True)
class Markup:
    """A text without its tags, and those tags in order."""

    plain: str
    tags: Sequence[Tag] = ()

    def with_tags(self) -> str:
        starts = [0, *(tag.offset + tag.width for tag in self.tags)]
        pieces = (
            self.plain[start : tag.offset] + tag.padding + tag.text
            for start, tag in zip(starts, self.tags, strict=False)
        )
        return "".join(pieces) + self.plain[starts[-1] :]

    def tagged_range(self, start: int, end: int) -> Range:
        """Where a range of the plain text is in `with_tags`, without the tags at its edges."""
        before, inside = bisect_right(self._offsets, start), bisect_left(self._offsets, end)
        return start + self._shifts[before], end + self._shifts[max(inside, before)]

    def plain_offset(self, offset: int) -> int:
        """The inverse, for an offset that is not inside a tag."""
        count = bisect_left(range(len(self.tags)), offset, key=lambda i: self._offsets[i] + self._shifts[i])
        return offset - self._shifts[count]

    @cached_property
    def _offsets(self) -> list[int]:
        return [tag.offset for tag in self.tags]

    @cached_property
    def _shifts(self) -> list[int]:
        return [0, *accumulate(len(tag.padding + tag.text) - tag.width for tag in self.tags)]


def find_tags(line: str, spans: Iterable[Span], is_partial: bool = False) -> list[Tag]:
    """The spans that are markup. What stands for a word is not, such as <file> with no end tag, or <x/> after a space.

    With `is_partial`, the text may go on, and so close any tag.
    """
    if "<" not in line:
        return []
    closed, tags = {name.lower() for name in _CLOSED_NAME.findall(line)}, []
    for start, end, kind in spans:
        # A user's pattern that matches inside a tag changes its kind.
        if not ((text := line[start:end])[0] == "<" and (kind == "markup" or _ONE_TAG.fullmatch(text))):
            continue
        slash, name = match.groups() if (match := TAG.match(text)) else ("", "")
        if slash:
            tags.append(Tag(start, text, "close", name.lower()))
        elif not name or text.endswith("/>") or name.lower() in _VOID:
            stands_alone = line[start - 1 : start] in " (\"'“„" and not line[end : end + 1].isalnum()
            if not stands_alone or _NEVER_A_WORD.fullmatch(name.lower()):
                tags.append(Tag(start, text, "empty", name.lower()))
        elif is_partial or name.lower() in closed or _SEPARATES_WORDS.fullmatch(name.lower()):
            tags.append(Tag(start, text, "open", name.lower()))
    return list(_with_footnote_marks(line, tags))


def extract_tags(text: str, is_partial: bool = False) -> Markup:
    return take_out(text, find_tags(text, find_spans(text), is_partial), 0, len(text))


def take_out(line: str, tags: Sequence[Tag], start: int, end: int) -> Markup:
    """Take the tags that `find_tags` found in a range of the line out of that range."""
    parts, placed, length, position = [], [], 0, start
    for run in _adjacent(tags):
        parts.append(line[position : run[0].offset])
        length, position = length + len(parts[-1]), _end(run[-1])
        before, after = parts[-1][-1:], line[position : min(position + 1, end)]
        space_at = _space_index(run, before, after) if before.strip() and after.isalnum() else None
        for index, tag in enumerate(run):
            placed.append(tag._replace(offset=length, width=int(index == space_at)))
            length += index == space_at
        parts.append(" " * (space_at is not None))
    return Markup("".join(parts) + line[position:end], placed)


def hide_tags(line: str) -> str:
    """Blank out the tags, with the same offsets. Those inside a word become invisible characters."""
    if "<" not in line:
        return line
    tags, parts, position = find_tags(line, spans := find_spans(line)), [], 0
    tag_starts = {tag.offset for tag in tags}
    edges = {edge for span in spans if span.start not in tag_starts for edge in span[:2]}
    for run in _adjacent(tags):
        start, end = run[0].offset, _end(run[-1])
        is_space = {start, end} & edges or _space_index(run, line[start - 1 : start], line[end : end + 1]) is not None
        parts += [line[position:start], (" " if is_space else "\N{WORD JOINER}") * (end - start)]
        position = end
    return "".join(parts) + line[position:]


def _with_footnote_marks(line: str, tags: Sequence[Tag]) -> Iterator[Tag]:
    """Make one empty tag of a number or an asterisk in tags that hangs on a word, so that the word is read alone."""
    runs, index = list(_adjacent(tags)), 0
    while index < len(runs):
        run, following = runs[index], runs[index + 1] if index + 1 < len(runs) else []
        start, end = run[0].offset, _end((following or run)[-1])
        is_mark = (
            [(tag.name, tag.kind, "close") for tag in run] == [(tag.name, "open", tag.kind) for tag in following[::-1]]
            and _FOOTNOTE_MARK.fullmatch(line, _end(run[-1]), following[0].offset)
            and _AFTER_A_WORD.match(line, start)
            and not line[end : end + 1].isalnum()
        )
        yield from [Tag(start, line[start:end], "empty")] if is_mark else run
        index += 2 if is_mark else 1


def _space_index(run: Sequence[Tag], before: str, after: str) -> int | None:
    """Which tag, if any, stands for a space between these characters."""
    for index, tag in enumerate(run):
        if _SEPARATES_WORDS.fullmatch(tag.name) or (tag.kind == "empty" and before in ".,:;!?-–)"):
            return index
    starts_word = before.islower() and after.isupper() and (len(run) > 1 or run[0].kind == "empty")
    return 0 if starts_word else None


def _adjacent(tags: Iterable[Tag]) -> Iterator[list[Tag]]:
    run: list[Tag] = []
    for tag in tags:
        if run and _end(run[-1]) < tag.offset:
            yield run
            run = []
        run.append(tag)
    yield from filter(None, [run])


def _end(tag: Tag) -> int:
    return tag.offset + len(tag.text)
