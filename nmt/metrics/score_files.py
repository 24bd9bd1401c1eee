"""The entry points of `nmt-score`: corpus scores, sentence scores and system comparisons."""

from typing import NamedTuple

from nmt.errors import UserError
from nmt.io.lines import display_name
from nmt.log import log
from nmt.metrics.base import Metric, References, Score, build_metric
from nmt.metrics.config import CORRECTION_METRICS, ScoreConfig
from nmt.metrics.inputs import read_inputs
from nmt.metrics.significance import Comparison, compare
from nmt.metrics.tokenizers import is_unsegmented
from nmt.options import check_options, path_list

_TOKENIZED_LINES = 100  # where sacrebleu warns


class SentenceScores(NamedTuple):
    metric: str
    signature: str
    scores: list[float | None]  # for each line, and None where it has no reference


def score_files(config: ScoreConfig) -> list[Score]:
    """Score one system by each metric."""
    outputs, metrics = _load(config)
    return [metric.corpus_score(outputs[0]) for metric in metrics]


def score_sentences(config: ScoreConfig) -> list[SentenceScores]:
    (output,), metrics = _load(config)
    results = []
    for metric in metrics:
        signature, scores = metric.sentence_scores(output)
        by_row = dict(zip(metric.rows, scores, strict=True))
        results.append(SentenceScores(metric.name, signature, [by_row.get(row) for row in range(len(output))]))
    return results


def compare_files(config: ScoreConfig) -> list[Comparison]:
    """Compare a list of systems by each metric."""
    outputs, metrics = _load(config)
    return [compare(outputs, metric, config.paired_test) for metric in metrics]


def _load(config: ScoreConfig) -> tuple[list[list[str]], list[Metric]]:
    """Check the options, read the systems' outputs, and build the metrics."""
    check_options(config)
    if not config.ref:
        raise UserError("give ref=FILE, the reference translations or corrections")
    is_list = isinstance(config.hyp, list | tuple)
    if config.paired_test != ScoreConfig.paired_test and not is_list:
        raise UserError("paired_test compares outputs; give them as hyp=[a.de,b.de], or leave it out")
    if config.sentence_level and is_list:
        raise UserError("sentence_level scores the lines of one output; give it as hyp=FILE")
    outputs, references = read_inputs(config)
    names = list(dict.fromkeys(path_list(config.metric))) or ["m2" if references.gold else "bleu"]
    metrics = [_build(name, config, outputs, references) for name in names]
    rows = set(metrics[0].rows)
    if lost := [row for row, line in enumerate(outputs[0]) if row not in rows and line.strip()]:
        log.warning(f"{len(lost):,} line(s) have no reference and are not scored, starting with line {lost[0] + 1}.")
    if "bleu" in names and config.tokenize != "none" and not references.gold:
        for path, output in zip(path_list(config.hyp), outputs, strict=True):
            _warn_if_tokenized(path, output)
    return outputs, metrics


def _build(name: str, config: ScoreConfig, outputs: list[list[str]], references: References) -> Metric:
    if name not in CORRECTION_METRICS:
        return build_metric(name, references, config.tokenize, config.lowercase)
    if config.lowercase:
        raise UserError(f"{name} is case-sensitive; leave out lowercase")
    if config.tokenize not in (None, "13a", "none", "char") and "bleu" not in path_list(config.metric):
        raise UserError(f"{name} splits at whitespace or into characters; give tokenize=none or char, or neither")
    if not (references.gold or references.sources):
        raise UserError(f"metric={name} needs src=FILE, the text before correction, or an M2 file as ref")
    tokenize = config.tokenize if config.tokenize in ("none", "char") else None
    if not tokenize and any(map(is_unsegmented, [*outputs, *references.texts])):
        tokenize = "char"
    return build_metric(name, references, tokenize)


def _warn_if_tokenized(path: str, lines: list[str]) -> None:
    """Replaces sacrebleu's warning, which names a parameter that nmt-score lacks and ignores short files."""
    count = sum(line.rstrip().endswith(" .") for line in lines)
    if count >= _TOKENIZED_LINES or count > max(len(lines) / 2, 4):
        log.warning(
            f"{display_name(path)} has {count:,} lines that end in a tokenized period ('.'). It looks like you forgot "
            "to detokenize your test data, which may hurt your score. To score tokenized text, give tokenize=none."
        )
