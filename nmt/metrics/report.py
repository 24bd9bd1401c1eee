"""Formatting scores as text or JSON for `nmt-score`."""

import json
from collections.abc import Sequence
from typing import Any

from nmt.io.lines import display_name
from nmt.metrics.base import Score
from nmt.metrics.config import METRICS
from nmt.metrics.score_files import SentenceScores
from nmt.metrics.significance import Comparison, SystemResult


def format_scores(scores: Sequence[Score], fmt: str) -> str:
    return _json(list(map(_record, scores))) if fmt == "json" else "\n".join(score.summary for score in scores)


def format_sentences(results: Sequence[SentenceScores], fmt: str) -> str:
    metrics, rows = [result.metric for result in results], zip(*(result.scores for result in results), strict=True)
    if fmt == "json":
        return "\n".join(json.dumps(dict(zip(metrics, row, strict=True))) for row in rows)
    return "\n".join("\t".join("nan" if score is None else f"{score:.2f}" for score in row) for row in rows)


def format_comparisons(comparisons: Sequence[Comparison], paths: Sequence[str], fmt: str) -> str:
    if fmt != "json":
        return "\n\n".join(_table(result, paths) for result in comparisons)
    return _json([{"signature": signature, "systems": _systems(systems, paths)} for signature, systems in comparisons])


def _json(records: list[dict[str, Any]]) -> str:
    """One metric gives an object and several a list, as in sacrebleu."""
    return json.dumps(records if len(records) > 1 else records[0])


def _systems(systems: Sequence[SystemResult], paths: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {"hyp": path, **_record(system.score), "interval": system.interval, "p_value": system.p_value}
        for path, system in zip(paths, systems, strict=True)
    ]


def _record(score: Score) -> dict[str, Any]:
    return {key: getattr(score, key) for key in ("metric", "score", "signature", "summary")} | score.details


def _table(comparison: Comparison, paths: Sequence[str]) -> str:
    baseline = comparison.systems[0].score
    metric, note = baseline.summary.partition("|")[0], " (lower is better)" * METRICS[baseline.metric].is_error_rate
    rows = [["system", metric + note, "95% interval", "p-value"]]
    for path, system in zip(paths, comparison.systems, strict=True):
        interval = "{:.2f} to {:.2f}".format(*system.interval)
        p_value = "baseline" if system.p_value is None else f"{system.p_value:.4f}"
        rows.append([display_name(path), f"{system.score.score:.2f}", interval, p_value])
    if len(paths) == 1:
        rows = [row[:-1] for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows]
    return "\n".join([*lines, f"{metric}|{comparison.signature}"])
