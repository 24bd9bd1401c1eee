"""Writing pairs as TSV that `parse_pairs` reads back unchanged.

The lines are plain, so that `cut` and `paste` work on them. Only where the reader would guess the layout wrongly do
they get a header or quotes.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from nmt.errors import UserError
from nmt.io.lines import UNDECODABLE
from nmt.io.pairs import Pair, parse_pairs
from nmt.io.tables import LOOKAHEAD_LINES, has_quoting
from nmt.log import errors_only

_HEADER = "source\ttarget"
_MAX_CHARACTERS = 100_000  # of a pair; the reader takes quoted cells of up to 131,072


def fits_tsv(source: str, target: str) -> bool:
    """Whether plain TSV can hold these stripped texts."""
    both = source + target
    has_bad_character = (
        "\t" in both or "\r" in both or "\0" in both or UNDECODABLE in both or source.startswith("\ufeff")
    )
    return not has_bad_character and len(both) <= _MAX_CHARACTERS


def format_tsv(pairs: Iterable[Pair]) -> Iterator[str]:
    """Yield the lines, with their ends. The pairs must fit, and have no empty side."""
    rest = iter(pairs)
    head = list(islice(rest, 2 * LOOKAHEAD_LINES))
    has_header = not _reads_back(head)
    for line in chain([_HEADER] * has_header, _format_rows(chain(head, rest), has_header)):
        yield line + "\n"


def _reads_back(pairs: list[Pair]) -> bool:
    with errors_only():
        try:
            return list(parse_pairs(_format_rows(iter(pairs), False), "", None, None)) == pairs
        except UserError:
            return False


def _format_rows(pairs: Iterator[Pair], has_header: bool) -> Iterator[str]:
    """The reader decides at the first quote whether the rest of the file is quoted, so this does too."""

    def join(cells: Iterable[str]) -> str:
        line = "\t".join(cells)
        return f"{line} " if has_header and line == _HEADER else line  # or it would be skipped as a second header

    had_comma = False
    for index, pair in enumerate(pairs):
        if '"' not in (line := join(pair)):
            had_comma = had_comma or "," in line
            yield line
            continue
        ahead = [pair, *islice(pairs, LOOKAHEAD_LINES)]
        is_quoted = has_quoting(list(map(join, ahead)), is_file_start=not index, had_comma=had_comma)
        yield from (join(map(_quote, one) if is_quoted else one) for one in chain(ahead, pairs))


def _quote(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if '"' in cell else cell
