"""Scoring files: all that `nmt-score` does."""

from collections.abc import Iterator
from typing import NamedTuple

from nmt.errors import UserError
from nmt.io.lines import display_name
from nmt.log import log
from nmt.metrics.config import CORRECTION_METRICS, ScoreConfig
from nmt.metrics.corrections import GleuBenchmark, MaxMatchBenchmark, plain_gold
from nmt.metrics.inputs import Texts, read_texts
from nmt.metrics.significance import Comparison, compare
from nmt.metrics.tokenizers import is_unsegmented
from nmt.metrics.translation import Benchmark, Score, Scorer, TranslationBenchmark
from nmt.options import check_options, path_list

_TOKENISED_LINES = 100  # where sacrebleu warns


class SentenceScores(NamedTuple):
    metric: str
    signature: str
    scores: list[float | None]  # for each line, and None where it has no reference


def score_files(config: ScoreConfig) -> list[Score]:
    """For one path as `hyp`: a score for each metric."""
    texts = _read(config)
    return [benchmark.measure(texts.outputs[0])[0] for _, benchmark in _benchmarks(config, texts)]


def score_sentences(config: ScoreConfig) -> list[SentenceScores]:
    texts, results = _read(config), []
    (output,) = texts.outputs
    for metric, benchmark in _benchmarks(config, texts):
        signature, scores = benchmark.sentence_scores(output)
        by_row = dict(zip(benchmark.rows, scores, strict=True))
        results.append(SentenceScores(metric, signature, [by_row.get(row) for row in range(len(output))]))
    return results


def compare_files(config: ScoreConfig) -> list[Comparison]:
    """For a list as `hyp`: a comparison for each metric."""
    texts = _read(config)
    return [compare(texts.outputs, benchmark, config.paired_test) for _, benchmark in _benchmarks(config, texts)]


def _read(config: ScoreConfig) -> Texts:
    check_options(config)
    if not config.ref:
        raise UserError("give ref=FILE, the reference translations or corrections")
    is_list = isinstance(config.hyp, list | tuple)
    if config.paired_test != ScoreConfig.paired_test and not is_list:
        raise UserError("paired_test compares outputs; give them as hyp=[a.de,b.de], or leave it out")
    if config.sentence_level and is_list:
        raise UserError("sentence_level scores the lines of one output; give it as hyp=FILE")
    return read_texts(config)


def _benchmarks(config: ScoreConfig, texts: Texts) -> Iterator[tuple[str, Benchmark]]:
    metrics = list(dict.fromkeys(path_list(config.metric))) or ["m2" if texts.gold else "bleu"]
    benchmarks = [_benchmark(metric, metrics, config, texts) for metric in metrics]  # each may refuse its keys
    rows = set(benchmarks[0].rows)
    if lost := [row for row, line in enumerate(texts.outputs[0]) if row not in rows and line.strip()]:
        log.warning(f"{len(lost):,} line(s) have no reference and are not scored, starting with line {lost[0] + 1}.")
    if "bleu" in metrics and config.tokenize != "none" and not texts.gold:
        for path, output in zip(path_list(config.hyp), texts.outputs, strict=True):
            _warn_if_tokenised(path, output)
    return zip(metrics, benchmarks, strict=True)


def _benchmark(metric: str, metrics: list[str], config: ScoreConfig, texts: Texts) -> Benchmark:
    if metric not in CORRECTION_METRICS:
        return TranslationBenchmark(Scorer(metric, config.tokenize, config.lowercase), texts.references)
    if config.lowercase:
        raise UserError(f"{metric} minds letter case; leave out lowercase")
    if config.tokenize not in (None, "13a", "none", "char") and "bleu" not in metrics:
        raise UserError(f"{metric} splits at white space or into characters; give tokenize=none or char, or neither")
    if not (texts.gold or texts.sources):
        raise UserError(f"metric={metric} needs src=FILE, the text before correction, or an M2 file as ref")
    gold = texts.gold or [
        plain_gold(source, own) for source, *own in zip(texts.sources, *texts.references, strict=True)
    ]
    tokenize = config.tokenize if config.tokenize in ("none", "char") else None
    if not tokenize and any(map(is_unsegmented, [*texts.outputs, *texts.references])):
        tokenize = "char"
    return (GleuBenchmark if metric == "gleu" else MaxMatchBenchmark)(gold, tokenize)


def _warn_if_tokenised(path: str, lines: list[str]) -> None:
    """sacrebleu's warning, whose own advice names a parameter that this command lacks. Short files get it too."""
    count = sum(line.rstrip().endswith(" .") for line in lines)
    if count >= _TOKENISED_LINES or count > max(len(lines) / 2, 4):
        log.warning(
            f"{display_name(path)} has {count:,} lines that end in a tokenized period ('.'). It looks like you forgot "
            "to detokenize your test data, which may hurt your score. To score tokenised text, give tokenize=none."
        )
