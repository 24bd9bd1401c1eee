"""What every format has in common: text units with inline codes, as in XLIFF, and the document that holds them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from nmt.errors import UserError


class InlineCode(NamedTuple):
    """A part of a text unit that is not translated. Each comes back exactly once, and pairs stay well nested.

    open and close enclose words, and follow them. A placeholder is read as a word, such as inline code, and may move.
    An empty code has no width, such as a comment. A break is read as a space, such as a soft wrap or the end of a cue.
    Empty codes and breaks keep their order, and a break comes back with no space beside it.
    """

    kind: Literal["open", "close", "placeholder", "empty", "break"]
    markup: str  # as the file has it


TextUnit = list[str | InlineCode]  # one or more whole sentences; its strings are plain text, with no escapes


class Document(NamedTuple):
    units: list[TextUnit]
    render: Callable[[Sequence[TextUnit]], str]  # the file, given each unit's translation
    warnings: Sequence[str] = ()  # the caller logs each after the file's name


class ParseError(UserError):
    """The caller puts the file's name before the message."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def to_markup(unit: TextUnit, escape: Callable[[str], str] = str) -> str:
    return "".join(escape(part) if isinstance(part, str) else part.markup for part in unit)


def splice(text: str, changes: Iterable[tuple[int, int, str]]) -> str:
    """Replace each (start, end) of the text, which must not overlap, and keep all the rest as it is."""
    parts, position = [], 0
    for start, end, new in sorted(changes):
        parts += [text[position:start], new]
        position = end
    return "".join([*parts, text[position:]])
