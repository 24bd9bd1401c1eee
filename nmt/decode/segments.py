"""Splitting a line that is too long for the model, and joining its translated pieces."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

_SENTENCE_END = re.compile(r"""[.!?…؟।]["'”“’»)\]]*\s+|[。！？]+[”’」』）]*""")


def split_line(line: str, fits: Callable[[str], bool]) -> list[str]:
    """The line's sentences. Those that do not fit are halved until they do, at spaces where there are any."""
    ends = [match.end() for match in _SENTENCE_END.finditer(line)]
    sentences = (line[start:end].strip() for start, end in zip([0, *ends], [*ends, len(line)], strict=True))
    return [piece for sentence in sentences if sentence for piece in _halve(sentence, fits)]


def _halve(text: str, fits: Callable[[str], bool]) -> list[str]:
    if len(text) == 1 or fits(text):
        return [text]
    middle = len(text) // 2
    cut = min((space.start() for space in re.finditer(r"\s", text)), key=lambda at: abs(at - middle), default=middle)
    return _halve(text[:cut].rstrip(), fits) + _halve(text[cut:].lstrip(), fits)


def join_pieces(pieces: Sequence[str]) -> str:
    """Join with spaces, except in Chinese and Japanese text, which has none."""
    if len(pieces) == 1:
        return pieces[0]
    parts: list[str] = []
    for piece in filter(None, pieces):
        if parts and not (_is_unspaced(parts[-1][-1]) and _is_unspaced(piece[0])):
            parts.append(" ")
        parts.append(piece)
    return "".join(parts)


def piece_starts(line: str, pieces: Sequence[str]) -> Iterator[int]:
    """Where the pieces that `split_line` gave lie."""
    position = 0
    for piece in pieces:
        yield (start := line.index(piece, position))
        position = start + len(piece)


def replace_pieces(line: str, pieces: Sequence[str], replacements: Sequence[str]) -> str:
    """The white space around and between the pieces stays as it is."""
    parts, position = [], 0
    for start, piece, replacement in zip(piece_starts(line, pieces), pieces, replacements, strict=True):
        parts += [line[position:start], replacement]
        position = start + len(piece)
    return "".join(parts) + line[position:]


def _is_unspaced(character: str) -> bool:
    is_wide = unicodedata.east_asian_width(character) in ("W", "F")
    return is_wide and not unicodedata.name(character, "").startswith("HANGUL")
