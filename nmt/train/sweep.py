"""The scores of a sweep's runs, side by side."""

from collections.abc import Mapping
from pathlib import Path

from nmt.train.best_model import saved_entry
from nmt.train.run_folder import RunFolder
from nmt.train.validation import LABELS


def score_table(outs: Mapping[str, Path]) -> str:
    """A row for each job, with the validation of the model that its folder holds."""
    rows = [{"job": job, **_cells(RunFolder(out))} for job, out in outs.items()]
    heads = {head: head for row in rows for head in row}
    table = [[row.get(head, "-") for head in heads] for row in (heads, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join("  ".join([job.ljust(first), *map(str.rjust, cells, widths)]) for job, *cells in table)


def _cells(folder: RunFolder) -> dict[str, str]:
    entry = (folder.has_model and saved_entry(folder)) or {}
    cells = {"step": str(entry["step"]), "loss": f"{entry['loss']:.3f}"} if "loss" in entry else {}
    for key, value in entry.items():
        valid_set, _, score = key.rpartition("/")
        if score in LABELS:
            cells[f"{valid_set} {LABELS[score]}".strip()] = f"{value:.2f}"
    return cells
