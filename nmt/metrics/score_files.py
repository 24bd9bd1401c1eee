"""Corpus scores, sentence scores, and comparisons of systems or of groups of runs."""

import os
from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

from nmt.errors import UserError
from nmt.io.files import is_glob
from nmt.io.lines import display_name
from nmt.log import log
from nmt.metrics.base import Metric, References, Score, build_metric
from nmt.metrics.config import CORRECTION_METRICS, ScoreConfig
from nmt.metrics.corrections import MaxMatchMetric
from nmt.metrics.inputs import Texts, find_runs, read_inputs
from nmt.metrics.significance.groups import GroupResult, compare_groups, find_testable
from nmt.metrics.significance.paired import Comparison, compare
from nmt.metrics.tokenizers import is_unsegmented
from nmt.options import check_options, path_list
from nmt.text.subwords import MARKERS, count_marked, find_segmentation, join_subwords

_TOKENIZED_LINES = 100  # where sacrebleu warns
_NO_TEXTS: Texts = MappingProxyType({})


class SentenceScores(NamedTuple):
    metric: str
    signature: str
    scores: list[float | None]  # for each line, and None where it has no reference


def score_files(config: ScoreConfig, texts: Texts = _NO_TEXTS) -> list[Score]:
    """Score one system by each metric."""
    outputs, metrics = _load(_systems(config, texts), config, texts)
    scores = [metric.corpus_score(outputs[0]) for metric in metrics]
    for score, metric in zip(scores, metrics, strict=True):
        if config.by_type and isinstance(metric, MaxMatchMetric):
            score.details["types"] = {
                name: {"score": one.score, "precision": one.precision, "recall": one.recall, **one._asdict()}
                for name, one in metric.by_type(outputs[0]).items()
            }
    return scores


def score_sentences(config: ScoreConfig, texts: Texts = _NO_TEXTS) -> list[SentenceScores]:
    (output,), metrics = _load(_systems(config, texts), config, texts)
    results = []
    for metric in metrics:
        signature, scores = metric.sentence_scores(output)
        by_row = dict(zip(metric.rows, scores, strict=True))
        results.append(SentenceScores(metric.name, signature, [by_row.get(row) for row in range(len(output))]))
    return results


def compare_files(config: ScoreConfig, texts: Texts = _NO_TEXTS) -> list[Comparison]:
    """Compare a list of systems by each metric."""
    outputs, metrics = _load(_systems(config, texts), config, texts)
    return [compare(outputs, metric, config.paired_test) for metric in metrics]


def compare_runs(config: ScoreConfig, texts: Texts = _NO_TEXTS) -> list[list[GroupResult]]:
    """Compare groups of runs by each metric."""
    _check(config)
    groups = find_runs(config, texts)
    paths = [path for runs in groups.values() for path in runs]
    outputs, metrics = _load(paths, config, texts)
    by_path = dict(zip(paths, outputs, strict=True))
    testable = find_testable(groups, by_path)
    return [compare_groups(groups, by_path, metric, testable) for metric in metrics]


def _systems(config: ScoreConfig, texts: Texts) -> list[str]:
    _check(config)
    for path in map(os.fspath, paths := path_list(config.hyp)):
        if path not in texts and is_glob(path) and "*" in path:
            raise UserError(f"there is no file {path}; hyp takes no glob, but a group of runs does: groups.NAME.hyp")
    return paths


def _check(config: ScoreConfig) -> None:
    check_options(config)
    if not config.ref:
        raise UserError("give ref=FILE, the reference translations or corrections")
    is_list, has_paired_test = isinstance(config.hyp, list | tuple), config.paired_test != ScoreConfig.paired_test
    if config.groups and config.hyp != ScoreConfig.hyp:
        raise UserError("groups take the place of hyp; give every output in a group, as groups.NAME.hyp")
    if config.groups and has_paired_test:
        raise UserError("paired_test compares single outputs, and groups get Welch's t-test; leave it out")
    if has_paired_test and not is_list:
        raise UserError("paired_test compares outputs; give them as hyp=[a.de,b.de], or leave it out")
    if config.sentence_level and (is_list or config.groups):
        raise UserError("sentence_level scores the lines of one output; give it as hyp=FILE")
    if config.by_type and (is_list or config.groups or config.sentence_level):
        raise UserError("by_type scores one output as a whole; give it as hyp=FILE, without sentence_level")


def _load(hyps: list[str], config: ScoreConfig, texts: Texts) -> tuple[list[list[str]], list[Metric]]:
    """Read the systems' outputs, and build the metrics."""
    outputs, references = _join_inputs(hyps, *read_inputs(hyps, config, texts), config)
    names = list(dict.fromkeys(path_list(config.metric))) or ["m2" if references.gold else "bleu"]
    if config.by_type and "m2" not in names:
        raise UserError("by_type needs metric=m2, which counts edits; add it")
    metrics = [_build(name, config, outputs, references) for name in names]
    rows = set(metrics[0].rows)
    if lost := [row for row, line in enumerate(outputs[0]) if row not in rows and line.strip()]:
        log.warning(f"{len(lost):,} line(s) have no reference and are not scored, starting with line {lost[0] + 1}.")
    if "bleu" in names and config.tokenize != "none" and not references.gold:
        for path, output in zip(hyps, outputs, strict=True):
            _warn_if_tokenized(path, output)
    return outputs, metrics


def _join_inputs(
    hyps: list[str], outputs: list[list[str]], references: References, config: ScoreConfig
) -> tuple[list[list[str]], References]:
    """Join subwords in each input that has them. Hypotheses often do where their references do not."""
    kinds: set[str] = set()

    def join(name: str, lines: Sequence[str]) -> list[str]:
        if kind := find_segmentation(lines, is_certain=bool(config.join_subwords)):
            log.warning(
                f"Joined the {MARKERS[kind]} subwords of {name}. To score them apart, give join_subwords=false."
            )
            kinds.add(kind)
            return [join_subwords(line, kind) for line in lines]
        if count := count_marked(lines):
            log.warning(
                f"{count:,} line(s) of {name} have @@ at the end of a word, and are scored as they are. If it marks "
                "subwords, give join_subwords=true."
            )
        return list(lines)

    if config.join_subwords is False:
        return outputs, references
    # Gold edits count the tokens of their sources, so an M2 file is never joined, and nor is what must match it.
    if find_segmentation([sentence.source for sentence in references.gold]):
        if config.join_subwords:
            raise UserError(
                "the edits of an M2 file count its subwords, which cannot be joined; leave out join_subwords"
            )
        return outputs, references
    outputs = list(map(join, map(display_name, hyps), outputs))
    if not references.gold:
        texts = list(map(join, map(display_name, path_list(config.ref)), references.texts))
        references = References(texts, join("the sources", references.sources))
    return outputs, references._replace(joined="+".join(sorted(kinds)))


def _build(name: str, config: ScoreConfig, outputs: list[list[str]], references: References) -> Metric:
    if name not in CORRECTION_METRICS:
        return build_metric(name, references, config.tokenize, config.lowercase)
    if config.lowercase:
        raise UserError(f"{name} is case-sensitive; leave out lowercase")
    if config.tokenize not in (None, "13a", "none", "char") and "bleu" not in path_list(config.metric):
        raise UserError(f"{name} splits at whitespace or into characters; give tokenize=none or char, or neither")
    if not (references.gold or references.sources):
        raise UserError(f"metric={name} needs src=FILE, the text before correction (sources= in Python), or an M2 ref")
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
