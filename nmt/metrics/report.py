"""The results of `nmt-score` and `nmt.score`, as numbers, text and JSON."""

import json
from collections.abc import Sequence
from typing import Any

from nmt.io.lines import display_name
from nmt.metrics import score_files
from nmt.metrics.base import Score
from nmt.metrics.config import METRICS, ScoreConfig
from nmt.metrics.inputs import Texts
from nmt.metrics.significance.groups import TEST_NAME, GroupResult
from nmt.metrics.significance.paired import Comparison

Record = dict[str, Any]


class Scores(dict[str, Any]):
    """The result of each metric, by its name. It prints as `nmt-score` does.

    A result is a number, a list of them with `sentence_level`, or in a comparison, a dict for each system or group.
    """

    def __init__(self, results: Record, details: list[Record], text: str) -> None:
        super().__init__(results)
        self.details = dict(zip(results, details, strict=True))  # by metric, as format=json gives them
        self.signatures: dict[str, str] = {metric: record["signature"] for metric, record in self.details.items()}
        self._text = text

    def __str__(self) -> str:
        return self._text


def report(config: ScoreConfig, texts: Texts, names: Sequence[str] = ()) -> Scores:
    """Score what `config` names. A list of systems is shown under `names`, or else by its paths."""
    if config.groups:
        return _report_groups(score_files.compare_runs(config, texts))
    if config.sentence_level:
        return _report_sentences(score_files.score_sentences(config, texts))
    if isinstance(config.hyp, list):
        return _report_systems(score_files.compare_files(config, texts), names or config.hyp)
    scores = score_files.score_files(config, texts)
    text = "\n".join(score.summary + _types_table(score) for score in scores)
    return Scores({score.metric: score.score for score in scores}, list(map(_record, scores)), text)


def to_json(scores: Scores, sentence_level: bool) -> str:
    """One metric gives an object and several a list, as in sacrebleu. Sentence scores are JSON Lines."""
    if sentence_level:
        return "\n".join(json.dumps(dict(zip(scores, row, strict=True))) for row in zip(*scores.values(), strict=True))
    records = list(scores.details.values())
    return json.dumps(records if len(records) > 1 else records[0])


def _report_sentences(results: Sequence[score_files.SentenceScores]) -> Scores:
    rows = zip(*(result.scores for result in results), strict=True)
    text = "\n".join("\t".join("nan" if score is None else f"{score:.2f}" for score in row) for row in rows)
    return Scores({result.metric: result.scores for result in results}, [one._asdict() for one in results], text)


def _report_systems(comparisons: Sequence[Comparison], names: Sequence[str]) -> Scores:
    results, details = {}, []
    for signature, systems in comparisons:
        records = [
            {"hyp": name, **_record(system.score), "interval": system.interval, "p_value": system.p_value}
            for name, system in zip(names, systems, strict=True)
        ]
        results[systems[0].score.metric] = dict(zip(names, records, strict=True))
        details.append({"signature": signature, "systems": records})
    return Scores(results, details, "\n\n".join(_systems_table(comparison, names) for comparison in comparisons))


def _report_groups(comparisons: Sequence[Sequence[GroupResult]]) -> Scores:
    results, details = {}, []
    for groups in comparisons:
        records = [
            group._asdict() | {"runs": [{"hyp": path, **_record(score)} for path, score in group.runs.items()]}
            for group in groups
        ]
        score = _first_score(groups)
        results[score.metric] = {record["name"]: record for record in records}
        details.append({"signature": score.signature, "test": TEST_NAME, "groups": records})
    return Scores(results, details, "\n\n".join(map(_groups_table, comparisons)))


def _first_score(groups: Sequence[GroupResult]) -> Score:
    return next(iter(groups[0].runs.values()))


def _record(score: Score) -> Record:
    return {key: getattr(score, key) for key in ("metric", "score", "signature", "summary")} | score.details


def _types_table(score: Score) -> str:
    if "types" not in score.details:
        return ""
    rows = [["type", "gold", "proposed", "correct", "precision", "recall", "F0.5"]]
    for name, one in score.details["types"].items():
        counts, rates = ("gold", "proposed", "correct"), ("precision", "recall", "score")
        rows.append([name, *(str(one[key]) for key in counts), *(f"{one[key]:.2f}" for key in rates)])
    return f"\n{_table(rows)}"


def _systems_table(comparison: Comparison, names: Sequence[str]) -> str:
    baseline = comparison.systems[0].score
    rows = [["system", _heading(baseline), "95% interval", "p-value"]]
    for name, system in zip(names, comparison.systems, strict=True):
        interval = "{:.2f} to {:.2f}".format(*system.interval)
        p_value = "baseline" if system.p_value is None else f"{system.p_value:.4f}"
        rows.append([display_name(name), f"{system.score.score:.2f}", interval, p_value])
    if len(names) == 1:
        rows = [row[:-1] for row in rows]
    return f"{_table(rows)}\n{_label(baseline)}|{comparison.signature}"


def _groups_table(groups: Sequence[GroupResult]) -> str:
    first = _first_score(groups)
    rows = [["group", "runs", _heading(first), "std", "difference", "p-value"]]
    for group in groups:
        std = "n/a" if group.std is None else f"{group.std:.2f}"
        test = ["", "baseline"] if group.difference is None else [f"{group.difference:+.2f}", _p_value(group.p_value)]
        rows.append([group.name, str(len(group.runs)), f"{group.mean:.2f}", std, *test])
        rows += [[f"  {display_name(path)}", "", f"{one.score:.2f}", "", "", ""] for path, one in group.runs.items()]
    note = "Means and sample standard deviations over runs."
    if len(groups) == 1:
        rows = [row[:-2] for row in rows]
    else:
        note += f" p-values are from {TEST_NAME}, two-sided."
    return f"{_table(rows)}\n{note}\n{_label(first)}|{first.signature}"


def _p_value(p_value: float | None) -> str:
    return "n/a" if p_value is None else "<0.0001" if p_value < 0.0001 else f"{p_value:.4f}"


def _label(score: Score) -> str:
    return score.summary.partition("|")[0]


def _heading(score: Score) -> str:
    return _label(score) + " (lower is better)" * METRICS[score.metric].is_error_rate


def _table(rows: list[list[str]]) -> str:
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows)
    return "\n".join(map(str.rstrip, lines))
