"""Scoring files: all that `nmt-score` does."""

from nmt.data.lines import align, display_name, peek, read_aligned, read_lines
from nmt.data.m2 import Annotated, annotate, is_m2, parse_m2
from nmt.errors import UserError
from nmt.metrics.config import CORRECTION_METRICS, ScoreConfig
from nmt.metrics.gleu import gleu
from nmt.metrics.maxmatch import max_match
from nmt.metrics.scores import Score, Scorer
from nmt.options import check_options


def score_files(config: ScoreConfig) -> Score:
    check_options(config)
    if not config.ref:
        raise UserError("give ref=FILE, the reference translations or corrections")
    if config.metric in CORRECTION_METRICS:
        return _score_corrections(config, config.ref)
    scorer = Scorer(config.metric, config.tokenize, config.lowercase)
    rows = list(read_aligned([config.hyp, *config.ref], config.encoding))
    _refuse_empty(len(rows), config)
    hypotheses, *references = zip(*rows, strict=True)
    return scorer(hypotheses, references)


def _score_corrections(config: ScoreConfig, references: list[str]) -> Score:
    if config.lowercase or config.tokenize not in (ScoreConfig.tokenize, "none"):
        raise UserError(
            f"{config.metric} splits at white space and minds letter case; leave out tokenize and lowercase"
        )
    hypotheses, gold = _read_corrections(config, references)
    _refuse_empty(len(gold), config)
    signature = f"nrefs:{max(len(sentence.annotators) for sentence in gold)}|case:mixed|tok:none"
    if config.metric == "gleu":
        score, deviation = gleu(hypotheses, [one.source for one in gold], [one.corrected() for one in gold])
        summary = f"GLEU|{signature} = {score:.2f} (deviation = {deviation:.2f})"
        return Score("gleu", score, signature, summary, {"deviation": deviation})
    result = max_match(hypotheses, gold)
    details = {"precision": result.precision, "recall": result.recall, **result._asdict()}
    rest = "precision = {precision:.2f} recall = {recall:.2f} correct = {correct} proposed = {proposed} gold = {gold}"
    summary = f"F0.5|{signature} = {result.score:.2f} ({rest.format_map(details)})"
    return Score("m2", result.score, signature, summary, details)


def _read_corrections(config: ScoreConfig, references: list[str]) -> tuple[list[str], list[Annotated]]:
    paths = [config.hyp, *references, *filter(None, [config.src])]
    openings, files = zip(*map(peek, [read_lines(path, config.encoding) for path in paths]), strict=True)
    if any(row.startswith("A ") and "|||" in row for row in openings[0]):
        raise UserError(f"{display_name(config.hyp)} is M2; give the corrected text, as format=text writes it")
    if not any(map(is_m2, openings[1 : 1 + len(references)])):
        if not config.src:
            raise UserError(f"metric={config.metric} needs src=FILE, the text before correction, or an M2 file as ref")
        rows = list(align(files, paths))
        return [row[0] for row in rows], [annotate(row[-1], row[1:-1]) for row in rows]
    if len(references) > 1:
        raise UserError("an M2 file holds all its annotators; give it as the only ref")
    hypotheses, gold = list(files[0]), list(parse_m2(files[1], display_name(paths[1])))
    if len(hypotheses) < len(gold) or any(map(str.strip, hypotheses[len(gold) :])):
        raise UserError(
            f"{display_name(config.hyp)} has {len(hypotheses)} lines, but {display_name(paths[1])} has "
            f"{len(gold)} sentences; correct the text of its S lines"
        )
    return hypotheses[: len(gold)], gold


def _refuse_empty(count: int, config: ScoreConfig) -> None:
    if not count:
        raise UserError(f"there is nothing to score: {display_name(config.hyp)} and its references are empty")
