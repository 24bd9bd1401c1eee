"""The few validation sentences whose translations a run shows."""

from collections.abc import Iterator, Mapping, Sequence

import regex

from nmt.data.corpus import Pair

# Controls, line breaks and changes of direction. The joiners, which some scripts are spelt with, stay.
_ACTIVE = regex.compile(r"[\p{Cc}\p{Cs}\p{Zl}\p{Zp}\u202a-\u202e\u2066-\u2069]")


def spread_rows(pairs: Sequence[Pair], count: int) -> list[int]:
    """The middle rows of `count` equal parts, among the pairs with text on both sides."""
    rows = [row for row, pair in enumerate(pairs) if all(pair)]
    count = min(count, len(rows))
    return [rows[(2 * part + 1) * len(rows) // (2 * count)] for part in range(count)]


def sample_lines(sample: Mapping[str, str], longest: int | None = None) -> Iterator[str]:
    """A labelled line for each text, with escapes for the characters that would act on a display."""
    for label, text in sample.items():
        shown = _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
        yield f"{label + ':':<11}{shown[:longest]}{'...' if longest and len(shown) > longest else ''}"
