"""Recognizing and joining subwords as other toolkits write them: `un@@ known` (BPE) and `▁un known` (SentencePiece)."""

import re
from collections.abc import Sequence

MARKERS = {"bpe": "@@", "spm": "▁"}  # by the name that signatures show
_MIN_BPE_SHARE = 0.01  # of lines; even a large vocabulary splits a word in far more
_BPE_END = re.compile(r"(?<=\S)@@(?: |\s*$)")
_BPE_PIECE = re.compile(r"[^\s@]@@( |$)")  # @@@ is a piece only in text that is known to be BPE
_BPE_SPLIT = re.compile(r"[^\s@]@@ \S")  # the evidence for that, as a line of chat may well end in @@
_OTHER_AT_SIGNS = re.compile(r"(?<!@)@@++(?=\S)|(?<!\S)@@(?!\S)")  # @@name, a@@b, or @@ alone
_DIFF_HUNK = re.compile(r"@@ -\d+(,\d+)? [-+]\d")
# A language tag may come first. ▁ is also the lowest bar of a sparkline, and a blank to fill in.
_PIECES = re.compile(r"(?!.*(?:\S▁|[▂-█]))\s*(?:(?:<\S+>|>>\S+<<|__\S+__|\[\S+]) )?▁")
_BYTE_PIECES = re.compile(r"(?:<0x[0-9A-F]{2}> ?)+")


def join_subwords(line: str, kind: str | None = None) -> str:
    """Join a line's subwords into words. `kind` is a key of `MARKERS`, and by default the line decides.

    One line cannot show whether `foo@@ bar` is BPE, so ask `find_segmentation` about text of unknown origin.
    """
    kind = kind or ("spm" if _PIECES.match(line) else "bpe" if _BPE_PIECE.search(line) else None)
    if kind == "spm" and "▁" in line:
        return _BYTE_PIECES.sub(_decode_bytes, line).replace(" ", "").replace("▁", " ").strip()
    return _BPE_END.sub("", line) if kind == "bpe" and not _DIFF_HUNK.search(line) else line


def find_segmentation(lines: Sequence[str], is_certain: bool = False) -> str | None:
    """Return the kind of subwords that a text is written in, if any. With `is_certain`, one marker is enough."""
    count = sum(1 for line in lines if line.strip())
    pieces, marked = sum(1 for line in lines if "▁" in line and _PIECES.match(line)), count_marked(lines)
    if 2 * pieces > count:
        return "spm"
    if is_certain:
        if any(join_subwords(line, "bpe") != line for line in lines):
            return "bpe"
        return "spm" if any("▁" in line for line in lines) else None
    others = sum(1 for line in lines if "@@" in line and _OTHER_AT_SIGNS.search(line))
    return "bpe" if marked > others and marked >= _MIN_BPE_SHARE * count else None


def count_marked(lines: Sequence[str]) -> int:
    """Count the lines in which @@ seems to split a word."""
    return sum(1 for line in lines if "@@" in line and _BPE_SPLIT.search(line) and not _DIFF_HUNK.search(line))


def _decode_bytes(pieces: re.Match[str]) -> str:
    """SentencePiece's byte fallback spells an unknown character in UTF-8."""
    return bytes.fromhex(re.sub("<0x|>", "", pieces[0])).decode(errors="replace")
