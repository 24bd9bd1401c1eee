"""Classify edits into ERRANT's main error types (Bryant et al., 2017), by rules and a lexicon."""

from collections.abc import Sequence
from dataclasses import replace

from nmt.text.correction.edits import Edit


def explain_edits(source: str, edits: Sequence[Edit], language: str | None) -> list[Edit]:
    """Fill in each edit's `type` and `message`. `language` is a code such as en or pt-BR, or None if unknown."""
    return [_explain(edit) for edit in edits]


def _explain(edit: Edit) -> Edit:
    if "".join(edit.original.lower().split()) == "".join(edit.correction.lower().split()):
        return replace(edit, type="ORTH", message="Check the capital letters and the spaces here.")
    if not any(map(str.isalnum, edit.original + edit.correction)):
        return replace(edit, type="PUNCT", message="Check the punctuation here.")
    return replace(edit, type="OTHER", message="Check the wording here.")
