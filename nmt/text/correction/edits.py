"""Extract the edits between a text and its correction, by a word-level diff."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rapidfuzz.distance import Indel, Levenshtein, Prefix

from nmt.text.correction.alignment import Span, join_moves, split_run
from nmt.text.markup.extraction import extract_tags
from nmt.text.word_alignment import Link
from nmt.text.words import WORD_OR_MARK, split_words

_MAX_TABLE_BITS = 10**8


@dataclass(frozen=True)
class Edit:
    """`correction` replaces `original`, which is `source[start:end]`. Offsets count characters."""

    start: int
    end: int
    original: str
    correction: str
    type: str = field(default="OTHER", compare=False)  # ERRANT's main class, such as PREP or VERB:SVA
    message: str = field(default="", compare=False)  # one line that explains the edit
    confidence: float | None = field(default=None, compare=False)  # from 0 to 1, where a corrector scored the edit


def changed_spans(before: Sequence[str], after: Sequence[str]) -> list[Span]:
    """Start and end in `before`, then in `after`, of each run of changes in a minimal diff."""
    ids: dict[str, int] = {}  # rapidfuzz would compare the words' hashes
    old, new = ([ids.setdefault(word, len(ids)) for word in words] for words in (before, after))
    # Indel keeps the most words, but needs a table of all pairs. Levenshtein does not, and its hint starts the search
    # in a narrow band, so that a long line with few changes takes linear time.
    is_short = len(old) * len(new) <= _MAX_TABLE_BITS
    operations = Indel.editops(old, new) if is_short else Levenshtein.editops(old, new, score_hint=1)
    spans, i, j = [], 0, 0
    for kept in operations.as_matching_blocks():  # the last is empty, at the end
        if (i, j) != (kept.a, kept.b):
            spans.append((i, kept.a, j, kept.b))
        i, j = kept.a + kept.size, kept.b + kept.size
    return spans


def error_spans(before: Sequence[str], after: Sequence[str]) -> list[Span]:
    """Like `changed_spans`, but with a span for each error, so that each makes sense without the others."""
    spans = [span for run in changed_spans(before, after) for span in split_run(before, after, run)]
    return join_moves(before, after, spans)


def find_edits(source: str, corrected: str) -> list[Edit]:
    """The edits, of whole words or of white space, that turn `source` into `corrected`. In order, with no overlap."""
    if source == corrected:
        return []
    (old, old_starts), (new, new_starts) = _locate_words(source), _locate_words(corrected)
    spans, edits = {(span[0], span[2]): span for span in error_spans(old[:-1], new[:-1])}, []
    i = j = start = new_start = 0
    while i < len(old):
        if span := spans.get((i, j)):
            i, j = span[1], span[3]
        end, new_end, kept = old_starts[i], new_starts[j], 0
        if not (span and (i, j) in spans):
            kept, i, j = len(old[i]), i + 1, j + 1  # whatever differs before this kept word is one edit
        elif not _owns_next_space(source[start:end], corrected[new_start:new_end]):
            end = start + len(source[start:end].rstrip())
            new_end = new_start + len(corrected[new_start:new_end].rstrip())
        if (original := source[start:end]) != (correction := corrected[new_start:new_end]):
            edits.append(_without_shared_space(start, original, correction))
        start, new_start = end + kept, new_end + kept
    return edits


def _owns_next_space(original: str, correction: str) -> bool:
    """Added or removed words that have no space before them, as at the start or after a bracket, take the next one."""
    changed = [side for side in (original, correction) if side.strip()]
    return len(changed) == 1 and not changed[0][0].isspace()


def edit_links(source: str, corrected: str) -> tuple[Link, ...]:
    """A correction's word alignments. A kept word links to itself, and others to the words that replace them."""
    markups = extract_tags(source, is_partial=True), extract_tags(corrected, is_partial=True)
    old, new = ([word.span() for word in WORD_OR_MARK.finditer(one.plain)] for one in markups)
    texts = [[one.plain[slice(*word)] for word in words] for one, words in zip(markups, (old, new), strict=True)]
    pairs, i, j = list[tuple[int, int]](), 0, 0
    for start, end, new_start, new_end in [*changed_spans(*texts), (len(old), len(old), len(new), len(new))]:
        pairs += zip(range(i, start), range(j, new_start), strict=True)
        if start < end and new_start < new_end:
            count = max(end - start, new_end - new_start)
            pairs += [
                (start + k * (end - start) // count, new_start + k * (new_end - new_start) // count)
                for k in range(count)
            ]
        i, j = end, new_end
    return tuple(Link(*old[i], *new[j]).with_tags(*markups) for i, j in pairs)


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    parts, position = [], 0
    for edit in edits:
        parts += [text[position : edit.start], edit.correction]
        position = edit.end
    return "".join(parts) + text[position:]


def _locate_words(text: str) -> tuple[list[str], list[int]]:
    """The words and their offsets. An empty word marks the end, so that any two texts end in a word they share."""
    words, starts, end = [], [], 0
    for token in split_words(text):
        end += len(token)
        if word := token.lstrip():
            words.append(word)
            starts.append(end - len(word))
    return [*words, ""], [*starts, len(text)]


def _without_shared_space(start: int, original: str, correction: str) -> Edit:
    leading = _shared_indent(original, correction)
    original, correction = original[leading:], correction[leading:]
    trailing = _shared_indent(original[::-1], correction[::-1])
    original, correction = original[: len(original) - trailing], correction[: len(correction) - trailing]
    return Edit(start + leading, start + leading + len(original), original, correction)


def _shared_indent(one: str, other: str) -> int:
    shared = one[: Prefix.similarity(one, other)]
    return len(shared) - len(shared.lstrip())
