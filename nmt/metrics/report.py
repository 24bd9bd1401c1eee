"""Scores as `nmt-score` prints them."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from nmt.data.lines import display_name
from nmt.metrics.comparing import Comparison
from nmt.metrics.scores import Score


def format_score(score: Score, form: str) -> str:
    return json.dumps(_record(score)) if form == "json" else score.summary


def format_comparison(comparison: Comparison, paths: Sequence[str], form: str) -> str:
    if form != "json":
        return _table(comparison, paths)
    systems = [
        {"hyp": path, **_record(system.score), "interval": system.interval, "p_value": system.p_value}
        for path, system in zip(paths, comparison.systems, strict=True)
    ]
    return json.dumps({"signature": comparison.signature, "systems": systems})


def _record(score: Score) -> dict[str, Any]:
    record = asdict(score)
    record |= record.pop("details")
    return record


def _table(comparison: Comparison, paths: Sequence[str]) -> str:
    metric = comparison.systems[0].score.summary.partition("|")[0]
    rows = [["system", metric, "95% interval", "p-value"]]
    for path, system in zip(paths, comparison.systems, strict=True):
        interval = "{:.2f} to {:.2f}".format(*system.interval)
        p_value = "baseline" if system.p_value is None else f"{system.p_value:.4f}"
        rows.append([display_name(path), f"{system.score.score:.2f}", interval, p_value])
    if len(paths) == 1:
        rows = [row[:-1] for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows]
    return "\n".join([*lines, f"{metric}|{comparison.signature}"])
