"""M2 files: tokenised sentences, each with the edits that its annotators made."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from nmt.errors import UserError
from nmt.io.lines import display_name, read_lines
from nmt.log import log
from nmt.text.edits import changed_spans

_NONE = "-NONE-"
_UNCORRECTED = ("Um", "UNK")  # NUCLE's unclear meaning, and ERRANT's error that was found but not corrected
_LAYOUT = "A start end|||type|||correction|||REQUIRED|||-NONE-|||annotator"
_SENTENCE = re.compile(r"\s*S(?:\s|$)")
_EDIT = re.compile(r"\s*A\s+(-?\d{1,9})\s+(-?\d{1,9})\s*\|\|\|")


@dataclass(frozen=True)
class GoldEdit:
    """Any one of `corrections` may take the place of the source's tokens from `start` up to `end`.

    An edit that only marks an error is never applied. MaxMatch counts it all the same, as the official scorer does.
    """

    start: int
    end: int
    corrections: tuple[str, ...]
    only_marks: bool = False


@dataclass(frozen=True)
class AnnotatedSentence:
    source: str
    annotators: tuple[tuple[GoldEdit, ...], ...]

    def corrected(self) -> list[str]:
        """Each annotator's sentence, with the first correction of each edit."""
        return [_apply(self.source.split(), edits) if edits else self.source for edits in self.annotators]


def _apply(tokens: list[str], edits: Iterable[GoldEdit]) -> str:
    result: list[str] = []
    position = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit.start >= position and not edit.only_marks:  # of edits that overlap, only the first can be made
            result += tokens[position : edit.start] + edit.corrections[0].split()
            position = edit.end
    return " ".join(result + tokens[position:])


def annotate(source: str, references: Sequence[str]) -> AnnotatedSentence:
    """Gold edits for plain references, from a diff of the tokens between white space."""
    tokens = source.split()
    annotators = (
        tuple(GoldEdit(start, end, (" ".join(words[i:j]),)) for start, end, i, j in changed_spans(tokens, words))
        for words in map(str.split, references)
    )
    return AnnotatedSentence(source, tuple(annotators))


def is_m2(opening: Sequence[str]) -> bool:
    """Whether a file that starts with these non-blank rows is M2."""
    if not opening or not _SENTENCE.match(opening[0]):
        return False
    # A sentence need not have an A line. Then only a tab tells a table from M2.
    return any(map(_EDIT.match, opening)) or all(_SENTENCE.match(row) and "\t" not in row for row in opening)


def read_m2(path: str, encoding: str = "utf-8") -> Iterator[AnnotatedSentence]:
    return parse_m2(read_lines(path, encoding), display_name(path))


def parse_m2(rows: Iterable[str], name: str) -> Iterator[AnnotatedSentence]:
    """`rows` are all the lines of a file, blank ones too, and `name` is what messages call it."""
    source, length = None, 0
    edits: dict[int, list[GoldEdit]] = {}
    for number, row in enumerate(rows, 1):
        if "\r" in row and re.search(r"\r[SA] ", row):
            raise UserError(f"{name}, line {number} holds rows that end in CR alone; save the file with LF or CRLF")
        if sentence := _SENTENCE.match(row):
            if source is not None:
                yield _gather(source, edits)
            source, edits = row[sentence.end() :].strip(), {}
            length = len(source.split())
        elif row.strip():
            if source is None:
                raise UserError(f"{name}, line {number} is not M2, which starts with S, a space and a sentence")
            annotator, edit = _parse_edit(row, f"{name}, line {number}")
            own = edits.setdefault(annotator, [])
            if edit and edit.end <= length:  # the official scorer drops the others too, and JFLEG has some
                own.append(edit)
    if source is not None:
        yield _gather(source, edits)


def _gather(source: str, edits: dict[int, list[GoldEdit]]) -> AnnotatedSentence:
    return AnnotatedSentence(source, tuple(tuple(edits[annotator]) for annotator in sorted(edits)) or ((),))


def _parse_edit(row: str, place: str) -> tuple[int, GoldEdit | None]:
    """The annotator's number and the edit, or None where the line says that nothing needs to change."""
    span = _EDIT.match(row)
    # Cut from both ends, so that a correction may start or end with a bar.
    kind, _, rest = row[span.end() if span else 0 :].partition("|||")
    fields = rest.rsplit("|||", 3)
    if not span or len(fields) != 4 or "|||" in fields[0] or not re.fullmatch(r"\s*\d{1,9}\s*", fields[3]):
        raise UserError(f"{place} is not M2; a line is either S and a sentence, or {_LAYOUT}")
    start, end, annotator = int(span[1]), int(span[2]), int(fields[3])
    if kind.strip() == "noop" or start == end == -1:
        return annotator, None
    if not 0 <= start <= end:
        raise UserError(f"{place} has an edit from token {start} to {end}; count from 0, and put the start first")
    corrections = ("" if text == _NONE else " ".join(text.split()) for text in fields[0].split("||"))
    return annotator, GoldEdit(start, end, tuple(corrections), kind.strip() in _UNCORRECTED)


def format_m2(annotated: AnnotatedSentence) -> str:
    """One block, with the blank line that ends it."""
    tokens = annotated.source.split()
    lines = ["S " + " ".join(tokens)]  # other readers end a line at CR or U+2028
    for number, edits in enumerate(annotated.annotators):
        for head in [_format_edit(edit, tokens) for edit in edits] or [f"-1 -1|||noop|||{_NONE}"]:
            lines.append(f"A {head}|||REQUIRED|||{_NONE}|||{number}")
    return "\n".join(lines) + "\n\n"


def _format_edit(edit: GoldEdit, tokens: list[str]) -> str:
    operation = "M" if edit.start == edit.end else "R" if edit.corrections[0] else "U"  # missing, replaced, unnecessary
    # An empty alternative would put its bars next to those of the field.
    deletion = _NONE if len(edit.corrections) > 1 else ""
    corrections = "||".join(_escape(text) or deletion for text in edit.corrections)
    # A mark that repeats its tokens needs no type of its own, and checkpoints hold a checksum of this text.
    needs_type = edit.only_marks and edit.corrections[0].split() != tokens[edit.start : edit.end]
    return f"{edit.start} {edit.end}|||{'UNK' if needs_type else f'{operation}:OTHER'}|||{corrections}"


def _escape(correction: str) -> str:
    """M2 has no escapes, but a space keeps text apart from the format's own marks."""
    text = " ".join(correction.split())
    if "||" in text:
        log.warning("M2 cannot hold || in a correction, so the bars in %r are written with spaces between", text)
        text = re.sub(r"\|(?=\|)", "| ", text)
    return f" {text} " if text == _NONE or text != text.strip("|") else text
