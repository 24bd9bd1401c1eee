"""Apply a corrector's edits to the original text, which the model saw only normalized and masked."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from rapidfuzz.distance import Levenshtein

from nmt.text.correction.edits import Edit, apply_edits, find_edits
from nmt.text.markup.extraction import Markup, Tag
from nmt.text.masking import MaskedSentence, unmask
from nmt.text.normalization import INVISIBLE
from nmt.text.protected import PLACEHOLDER
from nmt.text.sentences import Range
from nmt.text.word_alignment import map_offsets


def apply_correction(original: str, masked: MaskedSentence, seen: str, output: str) -> str:
    """Apply the edits in `output` to `original`. `seen` is the masked text after a tokenizer round trip."""
    text = undo_tokenizer_changes(masked.text, seen, output)
    if original == masked.normalized == masked.text and not masked.spans:
        return text
    # Moving a span takes two edits, so it is allowed only where neither of them can be dropped.
    has_same_placeholders = sorted(PLACEHOLDER.findall(text)) == sorted(PLACEHOLDER.findall(masked.text))
    may_move = original == masked.normalized and has_same_placeholders and not masked.missing(text)
    if masked.placeholders and not may_move:
        names = [name.span() for name in PLACEHOLDER.finditer(masked.text)]
        edits = (edit for edit in find_edits(masked.text, text) if not PLACEHOLDER.search(edit.correction))
        text = apply_edits(masked.text, [edit for edit in edits if not _touches(edit, names)])
    text = unmask(masked, text.upper() if masked.is_in_capitals else text, needs_all=False)[0]

    def is_safe(edit: Edit) -> bool:
        if masked.is_in_capitals and edit.original.upper() == edit.correction:
            return False
        if may_move and not _is_spacing(edit):  # masking changed the spaces next to spans
            return True
        holds_span = any(masked.text_of(span) in edit.correction for span in masked.spans)
        return not (holds_span or _touches(edit, [span[:2] for span in masked.spans]))

    return _apply_to_original(original, masked.normalized, filter(is_safe, find_edits(masked.normalized, text)))


def carry_tags(markup: Markup, corrected: str) -> str:
    """Put a sentence's tags into its correction. Each stays at its place, and what is inserted there goes outside."""
    edits, placed = find_edits(markup.plain, corrected), list[Tag]()
    index = shift = 0
    for tag in markup.tags:
        follows_insertion = tag.kind == "open" or tag.width
        while index < len(edits) and edits[index].end - bool(edits[index].original or follows_insertion) < tag.offset:
            shift, index = shift + len(edits[index].correction) - len(edits[index].original), index + 1
        offset = tag.offset + shift
        if index < len(edits) and (edit := edits[index]).start < tag.offset:
            offset = edit.start + shift + _offset_in_correction(edit, tag)
        offset = max(offset, placed[-1].offset + placed[-1].width if placed else 0)
        placed.append(tag._replace(offset=offset, width=tag.width * (corrected[offset : offset + 1] == " ")))
    return Markup(corrected, placed).with_tags()


def _offset_in_correction(edit: Edit, tag: Tag) -> int:
    """A tag at the edge of a word stays at one."""
    at, new = tag.offset - edit.start, edit.correction
    offset = int(map_offsets(edit.original, new)[at].clip(0, len(new)))
    while (
        not edit.original[at - 1 : at + 1].isalnum()
        and 0 < offset < len(new)
        and new[offset - 1 : offset + 1].isalnum()
    ):
        offset += -1 if tag.kind == "open" else 1
    return offset


def _is_spacing(edit: Edit) -> bool:
    return not (edit.original + edit.correction).strip()


def _touches(edit: Edit, ranges: Sequence[Range]) -> bool:
    reach = _is_spacing(edit)
    return any(edit.start - reach < end and start < edit.end + reach for start, end in ranges)


def _apply_to_original(original: str, normalized: str, edits: Iterable[Edit]) -> str:
    """Map edits of `normalized` back to `original`, skipping any that would remove a tab or a special space."""
    origins = ["", *normalized]  # any leading text, then the original text of each character of `normalized`
    for kind, start, end, first, last in Levenshtein.opcodes(normalized, original).as_list():
        if kind == "insert":
            origins[start] += original[first:last]
        elif kind != "equal":
            origins[start + 1 : end + 1] = list(original[first:last]) or [""] * (end - start)
    for edit in edits:
        old, new = origins[edit.start + 1 : edit.end + 1], ""
        for kind, start, end, first, last in Levenshtein.opcodes(edit.original, edit.correction).as_list():
            hidden = INVISIBLE.findall("".join(origin[1:] for origin in old[start:end]))
            new += "".join(old[start:end] if kind == "equal" else [edit.correction[first:last], *hidden])
        if _count_special_spaces(new) >= _count_special_spaces("".join(old)):
            origins[edit.start + 1 : edit.end + 1] = [""] * len(old)
            origins[edit.end] += new
    return "".join(origins)


def _count_special_spaces(text: str) -> int:
    return sum(character.isspace() and character != " " for character in text)


def undo_tokenizer_changes(original: str, seen: str, output: str) -> str:
    """Apply to `original` the edits that turn `seen`, its tokenizer round trip, into `output`.

    An edit is skipped if it touches a word that the tokenizer changed, or only changes the spaces next to one.
    """
    if seen == original:
        return output
    if not seen.strip():
        return original
    seen, output = (" ".join(filter(None, text.split(" "))) for text in (seen, output))  # a lost word leaves its space
    losses = find_edits(seen, original)
    ends, edits = [loss.end for loss in losses], list(losses)
    borders = {*ends, *(loss.start for loss in losses)}
    for edit in find_edits(seen, output):
        if borders & {edit.start, edit.end} and not (seen[edit.start : edit.end] + edit.correction).strip():
            continue
        following = bisect_right(ends, edit.start)
        if following == len(losses) or edit.end <= losses[following].start:
            edits.append(edit)
    return apply_edits(seen, sorted(edits, key=lambda one: (one.start, one.end)))
