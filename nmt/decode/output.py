"""The output of `nmt-translate`: formatting results, and checking where they may be written."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from nmt.decode.config import TranslateConfig
from nmt.decode.files.inputs import OUTPUT_OPTIONS, input_paths
from nmt.decode.processing.hypotheses import Hypothesis
from nmt.decode.processing.pairs import PairScore
from nmt.formats.overwrite_guard import model_files, reject_model_file
from nmt.formats.resolve import find_local
from nmt.io.lines import check_standard_input
from nmt.io.m2 import explain, format_m2
from nmt.io.outputs import check_outputs
from nmt.options import path_list
from nmt.text.correction.edits import Edit, apply_edits

# Templates for deleted and inserted text. The background color makes a changed space visible.
_BRACKETS = ("[-{}-]", "{{+{}+}}")
_COLORS = ("\x1b[9;97;41m{}\x1b[0m", "\x1b[30;42m{}\x1b[0m")


def format_pair(pair: PairScore, format: str) -> str:
    if format == "text":
        return f"{pair.score:.6f}\n"
    score = pair.score if math.isfinite(pair.score) else None  # JSON has no infinity
    record = {"score": score, "pieces": pair.pieces, "log_probs": pair.log_probs, **_alignments(pair)}
    return json.dumps(record, ensure_ascii=False) + "\n"


def _alignments(result: Hypothesis | PairScore) -> dict[str, Any]:
    return {} if result.alignments is None else {"alignments": result.alignments}


class Formatter:
    def __init__(self, config: TranslateConfig, corrects: bool, is_terminal: bool) -> None:
        self._format, self._nbest, self._corrects = config.format, config.nbest, corrects
        self._marks = _COLORS if is_terminal and not os.environ.get("NO_COLOR") else _BRACKETS

    def __call__(self, hypotheses: list[Hypothesis], line_number: int) -> str:
        if self._format == "jsonl":
            return json.dumps({"hypotheses": [self._record(one) for one in hypotheses]}, ensure_ascii=False) + "\n"
        if self._format == "m2":
            best = hypotheses[0]
            return format_m2(explain(best.source, [one.text for one in hypotheses], best.language), with_types=True)
        texts = [self._diff(one) if self._format == "diff" else one.text for one in hypotheses]
        if self._nbest == 1:
            return texts[0] + "\n"
        return "".join(f"{line_number}\t{one.score:.4f}\t{text}\n" for one, text in zip(hypotheses, texts, strict=True))

    def _record(self, hypothesis: Hypothesis) -> dict[str, Any]:
        edits = {"edits": [asdict(edit) for edit in hypothesis.edits]} if self._corrects else {}
        return (
            {"text": hypothesis.text, "score": hypothesis.score, "warnings": hypothesis.warnings}
            | edits
            | _alignments(hypothesis)
        )

    def _diff(self, hypothesis: Hypothesis) -> str:
        def mark(edit: Edit) -> Edit:
            changes = zip(self._marks, (edit.original, edit.correction), strict=True)
            return replace(edit, correction="".join(template.format(text) for template, text in changes if text))

        return apply_edits(hypothesis.source, map(mark, hypothesis.edits))


def check_paths(config: TranslateConfig, files: Sequence[tuple[str, str]] = ()) -> None:
    """Reject an output path that would overwrite an input, another output or any model's file.

    `files` has the input and output path of each file in a folder.
    """
    read = input_paths(config) + [("input", path) for path, _ in files]
    written = [(option, name) for option in OUTPUT_OPTIONS if (name := getattr(config, option))]
    written += [("output", path) for _, path in files]
    check_standard_input(read)
    for option, name in written:
        reject_model_file(option, name)
    for folder in filter(None, map(find_local, path_list(config.model))):
        read += [("the model's", str(path)) for path in model_files(folder)]
    check_outputs(read, written)
