"""Keeping a corrected document byte for byte, outside its edits.

A format writes a changed text unit in its own way: `&eacute;` may become `é`, and a line end a space. To tell that from
the corrector's edits, the same units are also written without the edits. A three-way merge then undoes the difference.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from rapidfuzz.distance import Levenshtein

from nmt.documents.formats import FORMATS, parse_document
from nmt.documents.formats.common import LETTER
from nmt.documents.units import Document, ParseError, TextUnit, splice

_TOKEN = re.compile(r"&#?\w{1,32};|\\u\w{4}|\\.|\w+|[ \t\r\n]+|.", re.DOTALL)
_MARK = "qzxjvq"  # makes a format write a unit anew. Inside a word, it changes nothing else.


def render_corrections(document: Document, corrections: Sequence[TextUnit], format: str) -> str:
    corrected = document.render(corrections)
    if FORMATS[format].is_bilingual or corrections == document.units:  # a new target has no bytes to keep
        return corrected
    marked = [old if new == old else _marked(old) for old, new in zip(document.units, corrections, strict=True)]
    base = document.render(marked).replace(_MARK, "")
    edits = list(_changes(base, corrected))
    ends = [end for _, end, _ in edits]

    def is_clear(start: int, end: int) -> bool:
        following = bisect_right(ends, start)
        return following == len(edits) or edits[following][0] >= end

    spellings = [change for change in _changes(base, document.render(document.units)) if is_clear(*change[:2])]
    if not spellings:
        return corrected
    merged = splice(base, edits + spellings)
    try:  # beside an edit, a character may need an escape that it did not need before
        return merged if _texts(merged, format) == _texts(corrected, format) else corrected
    except ParseError:
        return corrected


def _marked(unit: TextUnit) -> TextUnit:
    return [LETTER.sub(rf"\g<0>{_MARK}", part, count=1) if isinstance(part, str) else part for part in unit]


def _changes(old: str, new: str) -> Iterator[tuple[int, int, str]]:
    """The (start, end, text) of whole tokens that turn `old` into `new`, in order."""
    before, after = _TOKEN.findall(old), _TOKEN.findall(new)
    offsets, i, j = [0, *accumulate(map(len, before))], 0, 0
    for block in Levenshtein.editops(before, after, score_hint=64).as_matching_blocks():
        if (block.a, block.b) != (i, j):
            yield offsets[i], offsets[block.a], "".join(after[j : block.b])
        i, j = block.a + block.size, block.b + block.size


def _texts(text: str, format: str) -> list[list[object]]:
    units = parse_document(text, format).units
    return [[part.split() if isinstance(part, str) else part.kind for part in unit] for unit in units]
