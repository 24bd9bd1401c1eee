"""Keyboard accelerators, as in &File or _Open. The model sees the plain word, and the mark goes back afterwards."""

import re
from collections.abc import Iterable, Iterator

from nmt.documents.formats.common import combine
from nmt.documents.formats.messages.message import parse_message
from nmt.documents.formats.messages.syntax import PLAIN, Syntax
from nmt.documents.units import Document
from nmt.text.protected import find_spans

_MAX_LABEL = 80  # characters
_CLEAR_CASE = re.compile(r"(?<!\S)([&_])[A-Z][a-z]++(?![\w;])")
_ACCELERATOR = {
    "&": re.compile(r"[^&]*+(?!(?<=[A-Z])&[A-Z]+\b|&\w+;)&(?P<key>[^\W_])[^&]*+"),  # not R&D or &amp;
    "_": re.compile(r"(?:[^_]*\s)?(?:[A-Z][a-z]*+)?_(?P<key>[^\W_])(?![A-Z])[^_]*+"),  # not user_id or _POSIX
}


def accelerator_marks(messages: Iterable[str]) -> list[str]:
    """The marks that a catalogue plainly uses."""
    return sorted({found[1] for text in messages if len(text) <= _MAX_LABEL for found in _CLEAR_CASE.finditer(text)})


def parse_label(text: str, syntax: Syntax | None, marks: list[str]) -> Document:
    """Like `parse_message`, for a message that may have an accelerator."""
    for mark in marks if len(text) <= _MAX_LABEL and "\n" not in text else ():
        if (found := _ACCELERATOR[mark].fullmatch(text)) and found.start("key") in _free_offsets(text, syntax):
            break
    else:
        return parse_message(text, syntax)
    plain, key = text.replace(mark, ""), found["key"]
    return combine(
        [parse_message(plain, syntax)], lambda new: text if new[0] == plain else _put_back(new[0], mark, key, syntax)
    )


def _put_back(text: str, mark: str, key: str, syntax: Syntax | None) -> str:
    """Before the same letter, or else the first. Scripts without case add the key in brackets, by convention."""
    text = text.replace(mark, mark * 2)
    letters = [at for at in _free_offsets(text, syntax) if text[at].isalnum() and text[at - 1 : at] != mark]
    same = [at for at in letters if text[at].lower() == key.lower()]
    initial = [at for at in same if not text[at - 1 : at].isalnum()]
    if places := initial or same or [at for at in letters if text[at].isupper() or text[at].islower()]:
        return f"{text[: places[0]]}{mark}{text[places[0] :]}"
    end = len(text.rstrip(" .…:："))
    return f"{text[:end]}({mark}{key.upper()}){text[end:]}"


def _free_offsets(text: str, syntax: Syntax | None) -> Iterator[int]:
    """Those outside directives, tags and addresses."""
    ranges = [span[:2] for span in find_spans(text)] + [found.span() for found in (syntax or PLAIN).directives(text)]
    taken = {at for where in ranges for at in range(*where)}
    return (at for at in range(len(text)) if at not in taken)
