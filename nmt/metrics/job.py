"""Scoring files: all that `nmt-score` does."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nmt.data.lines import STANDARD_STREAM, align, display_name, peek, read_lines
from nmt.data.m2 import Annotated, annotate, is_m2, parse_m2
from nmt.errors import UserError
from nmt.metrics.benchmarks import Benchmark, GleuBenchmark, MaxMatchBenchmark, TranslationBenchmark
from nmt.metrics.comparing import Comparison, compare
from nmt.metrics.config import CORRECTION_METRICS, ScoreConfig
from nmt.metrics.scores import Score, Scorer
from nmt.options import check_options, path_list

Row = tuple[str, ...]  # one sentence, from each of the files


def score_files(config: ScoreConfig) -> Score:
    """For one path as `hyp`."""
    if config.paired_test != ScoreConfig.paired_test:
        raise UserError("paired_test compares outputs; give them as hyp=[a.de,b.de], or leave it out")
    (output,), benchmark = _read(config)
    return benchmark.score(output)


def compare_files(config: ScoreConfig) -> Comparison:
    """For a list as `hyp`."""
    return compare(*_read(config), config.paired_test)


def _read(config: ScoreConfig) -> tuple[list[Sequence[str]], Benchmark]:
    """The lines of each output, and what they are scored against."""
    check_options(config)
    if not config.ref:
        raise UserError("give ref=FILE, the reference translations or corrections")
    hyps = path_list(config.hyp)
    if config.metric in CORRECTION_METRICS:
        rows, gold = _read_corrections(config, hyps, config.ref)
        return _columns(rows, hyps), GleuBenchmark(gold) if config.metric == "gleu" else MaxMatchBenchmark(gold)
    scorer, paths = Scorer(config.metric, config.tokenize, config.lowercase), [*hyps, *config.ref]
    columns = _columns(list(align(_open_all(paths, config.encoding), paths)), hyps)
    return columns[: len(hyps)], TranslationBenchmark(scorer, columns[len(hyps) :])


def _read_corrections(config: ScoreConfig, hyps: list[str], refs: list[str]) -> tuple[list[Row], list[Annotated]]:
    if config.lowercase or config.tokenize not in (None, "13a", "none"):
        raise UserError(
            f"{config.metric} splits at white space and minds letter case; leave out tokenize and lowercase"
        )
    paths, first_ref = [*hyps, *refs, *filter(None, [config.src])], len(hyps)
    openings, files = zip(*map(peek, _open_all(paths, config.encoding)), strict=True)
    for path, opening in zip(hyps, openings, strict=False):
        if any(row.startswith("A ") and "|||" in row for row in opening):
            raise UserError(f"{display_name(path)} is M2; give the corrected text, as format=text writes it")
    if not any(map(is_m2, openings[first_ref : first_ref + len(refs)])):
        if not config.src:
            raise UserError(f"metric={config.metric} needs src=FILE, the text before correction, or an M2 file as ref")
        rows = list(align(files, paths))
        return [row[:first_ref] for row in rows], [annotate(row[-1], row[first_ref:-1]) for row in rows]
    if len(refs) > 1:
        raise UserError("an M2 file holds all its annotators; give it as the only ref")
    rows, gold = list(align(files[:first_ref], hyps)), list(parse_m2(files[first_ref], display_name(refs[0])))
    if len(rows) < len(gold) or any(line.strip() for row in rows[len(gold) :] for line in row):
        raise UserError(
            f"{display_name(hyps[0])} has {len(rows)} lines, but {display_name(refs[0])} has "
            f"{len(gold)} sentences; correct the text of its S lines"
        )
    return rows[: len(gold)], gold


def _open_all(paths: list[str], encoding: str) -> list[Iterator[str]]:
    for path in paths:
        if paths.count(path) > 1 and (path == STANDARD_STREAM or Path(path).is_fifo()):
            raise UserError(f"{display_name(path)} can be read only once; give files for all but one of its uses")
    return [read_lines(path, encoding) for path in paths]


def _columns(rows: list[Row], hyps: list[str]) -> list[Sequence[str]]:
    if not rows:
        raise UserError(f"there is nothing to score: {display_name(hyps[0])} and its references are empty")
    return list(zip(*rows, strict=True))
