"""The M2 format for GEC: tokenized sentences, each with its annotators' edits."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from nmt.errors import UserError
from nmt.io.lines import display_name, read_lines
from nmt.log import log
from nmt.text.correction.edits import changed_spans, error_spans
from nmt.text.correction.error_types import classify, describe, has_english

_NONE = "-NONE-"
_DETECTION_ONLY_TYPES = ("Um", "UNK")  # NUCLE's unclear meaning, and ERRANT's error that was found but not corrected
_EDIT_SYNTAX = "A start end|||type|||correction|||REQUIRED|||-NONE-|||annotator"
_SENTENCE = re.compile(r"\s*S(?:\s|$)")
_EDIT = re.compile(r"\s*A\s+(-?\d{1,9})\s+(-?\d{1,9})\s*\|\|\|")


@dataclass(frozen=True)
class GoldEdit:
    """Replaces the source tokens [start, end) with any one of `corrections`.

    A detection-only edit is never applied. MaxMatch still counts it, as the official scorer does.
    """

    start: int
    end: int
    corrections: tuple[str, ...]
    is_detection_only: bool = False
    type: str = field(default="", compare=False)  # if known, without ERRANT's M:, R: or U:
    comment: str = field(default=_NONE, compare=False)


@dataclass(frozen=True)
class AnnotatedSentence:
    source: str
    annotators: tuple[tuple[GoldEdit, ...], ...]

    def corrected(self) -> list[str]:
        """Each annotator's corrected sentence, using the first correction of each edit."""
        return [_apply(self.source.split(), edits) if edits else self.source for edits in self.annotators]


def annotate(source: str, references: Sequence[str]) -> AnnotatedSentence:
    """Derive gold edits from plain references, by a diff of their whitespace-separated tokens."""
    tokens = source.split()
    annotators = (
        tuple(GoldEdit(start, end, (" ".join(words[i:j]),)) for start, end, i, j in changed_spans(tokens, words))
        for words in map(str.split, references)
    )
    return AnnotatedSentence(source, tuple(annotators))


def explain(source: str, corrections: Sequence[str], language: str | None = None) -> AnnotatedSentence:
    """Like `annotate`, but with an edit for each error, which has its type, and its message as the comment."""
    tokens, is_english = source.split(), has_english(" ".join([source, *corrections]), language)

    def explained(start: int, end: int, words: list[str]) -> GoldEdit:
        kind = classify_edit(edit := GoldEdit(start, end, (" ".join(words),)), tokens, is_english)
        message = describe(kind, " ".join(tokens[start:end]), edit.corrections[0])
        return replace(edit, type=kind, comment=message.replace("|", "¦"))

    annotators = (
        tuple(explained(start, end, words[i:j]) for start, end, i, j in error_spans(tokens, words))
        for words in map(str.split, corrections)
    )
    return AnnotatedSentence(source, tuple(annotators))


def classify_edit(edit: GoldEdit, tokens: Sequence[str], is_english: bool) -> str:
    sides = tokens[max(edit.start - 1, 0) : edit.start], tokens[edit.start : edit.end], tokens[edit.end : edit.end + 1]
    left, original, right = map(" ".join, sides)
    return classify(original, edit.corrections[0], left, right, is_english)


def is_m2(first_rows: Sequence[str]) -> bool:
    """Whether a file that starts with these non-blank rows is M2."""
    if not first_rows or not _SENTENCE.match(first_rows[0]):
        return False
    # A sentence may have no A line. Then only a tab distinguishes a table from M2.
    return any(map(_EDIT.match, first_rows)) or all(_SENTENCE.match(row) and "\t" not in row for row in first_rows)


def read_m2(path: str, encoding: str = "utf-8") -> Iterator[AnnotatedSentence]:
    return parse_m2(read_lines(path, encoding), display_name(path))


def parse_m2(rows: Iterable[str], name: str) -> Iterator[AnnotatedSentence]:
    """Parse all the lines of a file, including blank ones. `name` is for error messages."""
    source, length = None, 0
    edits: dict[int, list[GoldEdit]] = {}
    for number, row in enumerate(rows, 1):
        if "\r" in row and re.search(r"\r[SA] ", row):
            raise UserError(f"{name}, line {number} holds rows that end in CR alone; save the file with LF or CRLF")
        if sentence := _SENTENCE.match(row):
            if source is not None:
                yield _sentence(source, edits)
            source, edits = row[sentence.end() :].strip(), {}
            length = len(source.split())
        elif row.strip():
            if source is None:
                raise UserError(f"{name}, line {number} is not M2, which starts with S, a space and a sentence")
            annotator, edit = _parse_edit(row, f"{name}, line {number}")
            annotator_edits = edits.setdefault(annotator, [])
            if edit and edit.end <= length:  # the official scorer drops the others too, and JFLEG has some
                annotator_edits.append(edit)
    if source is not None:
        yield _sentence(source, edits)


def format_m2(annotated: AnnotatedSentence, with_types: bool = False) -> str:
    """Format one sentence block, including the blank line that ends it. Without types, every edit is OTHER."""
    tokens = annotated.source.split()
    lines = ["S " + " ".join(tokens)]  # other readers end a line at CR or U+2028
    for number, edits in enumerate(annotated.annotators):
        shown = edits if with_types else [replace(edit, type="", comment=_NONE) for edit in edits]
        for head in [_format_edit(edit, tokens) for edit in shown] or [f"-1 -1|||noop|||{_NONE}|||REQUIRED|||{_NONE}"]:
            lines.append(f"A {head}|||{number}")
    return "\n".join(lines) + "\n\n"


def _apply(tokens: list[str], edits: Iterable[GoldEdit]) -> str:
    result: list[str] = []
    position = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit.start >= position and not edit.is_detection_only:  # skips overlapping edits
            result += tokens[position : edit.start] + edit.corrections[0].split()
            position = edit.end
    return " ".join(result + tokens[position:])


def _sentence(source: str, edits: dict[int, list[GoldEdit]]) -> AnnotatedSentence:
    return AnnotatedSentence(source, tuple(tuple(edits[annotator]) for annotator in sorted(edits)) or ((),))


def _parse_edit(row: str, location: str) -> tuple[int, GoldEdit | None]:
    """Return the annotator's number and the edit, which is None for a noop."""
    span = _EDIT.match(row)
    # Split from both ends, so that a correction may start or end with a bar.
    error_type, _, rest = row[span.end() if span else 0 :].partition("|||")
    fields = rest.rsplit("|||", 3)
    if not span or len(fields) != 4 or "|||" in fields[0] or not re.fullmatch(r"\s*\d{1,9}\s*", fields[3]):
        raise UserError(f"{location} is not M2; a line is either S and a sentence, or {_EDIT_SYNTAX}")
    start, end, annotator = int(span[1]), int(span[2]), int(fields[3])
    if error_type.strip() == "noop" or start == end == -1:
        return annotator, None
    if not 0 <= start <= end:
        raise UserError(f"{location} has an edit from token {start} to {end}; count from 0, and put the start first")
    corrections = ("" if text == _NONE else " ".join(text.split()) for text in fields[0].split("||"))
    kind = re.sub("^[MRU]:", "", error_type.strip())
    return annotator, GoldEdit(start, end, tuple(corrections), error_type.strip() in _DETECTION_ONLY_TYPES, kind)


def _format_edit(edit: GoldEdit, tokens: list[str]) -> str:
    operation = "M" if edit.start == edit.end else "R" if edit.corrections[0] else "U"  # missing, replaced, unnecessary
    # An empty alternative would merge its || with the field separator.
    deletion = _NONE if len(edit.corrections) > 1 else ""
    corrections = "||".join(_escape(text) or deletion for text in edit.corrections)
    # A detection that repeats its tokens needs no UNK. Checkpoints hold a checksum of this text: do not change it.
    needs_type = edit.is_detection_only and edit.corrections[0].split() != tokens[edit.start : edit.end]
    kind = "UNK" if needs_type else f"{operation}:{edit.type or 'OTHER'}"
    return f"{edit.start} {edit.end}|||{kind}|||{corrections}|||REQUIRED|||{edit.comment}"


def _escape(correction: str) -> str:
    """M2 has no escapes, so add spaces where the text would be read as the format's own syntax."""
    text = " ".join(correction.split())
    if "||" in text:
        log.warning("M2 cannot hold || in a correction, so the bars in %r are written with spaces between", text)
        text = re.sub(r"\|(?=\|)", "| ", text)
    return f" {text} " if text == _NONE or text != text.strip("|") else text
