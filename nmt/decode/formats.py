"""A line's hypotheses or a pair's score, as `nmt-translate` writes them."""

import json
import math
import os
from dataclasses import asdict
from typing import Any

from nmt.data.m2 import annotate, format_m2
from nmt.decode.config import TranslateConfig
from nmt.decode.hypotheses import Hypothesis
from nmt.decode.pairs import PairScore

# What goes around removed text, and around added text. The background makes a changed space visible.
_BRACKETS = ("[-{}-]", "{{+{}+}}")
_COLOURS = ("\x1b[9;97;41m{}\x1b[0m", "\x1b[30;42m{}\x1b[0m")


def format_pair(pair: PairScore, format: str) -> str:
    if format == "text":
        return f"{pair.score:.6f}\n"
    score = pair.score if math.isfinite(pair.score) else None  # JSON has no infinity
    return json.dumps({"score": score, "pieces": pair.pieces, "log_probs": pair.log_probs}, ensure_ascii=False) + "\n"


class Formatter:
    def __init__(self, config: TranslateConfig, corrects: bool, is_terminal: bool) -> None:
        self._format, self._nbest, self._corrects = config.format, config.nbest, corrects
        self._marks = _COLOURS if is_terminal and not os.environ.get("NO_COLOR") else _BRACKETS

    def __call__(self, hypotheses: list[Hypothesis], line_number: int) -> str:
        if self._format == "jsonl":
            return json.dumps({"hypotheses": [self._record(one) for one in hypotheses]}, ensure_ascii=False) + "\n"
        if self._format == "m2":
            return format_m2(annotate(hypotheses[0].source, [one.text for one in hypotheses]))
        texts = [self._diff(one) if self._format == "diff" else one.text for one in hypotheses]
        if self._nbest == 1:
            return texts[0] + "\n"
        return "".join(f"{line_number}\t{one.score:.4f}\t{text}\n" for one, text in zip(hypotheses, texts, strict=True))

    def _record(self, hypothesis: Hypothesis) -> dict[str, Any]:
        edits = {"edits": [asdict(edit) for edit in hypothesis.edits]} if self._corrects else {}
        return {"text": hypothesis.text, "score": hypothesis.score, "warnings": hypothesis.warnings, **edits}

    def _diff(self, hypothesis: Hypothesis) -> str:
        parts, position = [], 0
        for edit in hypothesis.edits:
            changes = zip(self._marks, (edit.original, edit.correction), strict=True)
            parts += [hypothesis.source[position : edit.start], *(mark.format(text) for mark, text in changes if text)]
            position = edit.end
        return "".join(parts) + hypothesis.source[position:]
