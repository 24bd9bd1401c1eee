"""`nmt.clean`, and the pass over a corpus that `nmt-clean` shares with it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from nmt.cgroups import usable_cores
from nmt.cleaning.config import CleanConfig, InputConfig
from nmt.cleaning.inputs import Corpus, in_blocks, read_test_sets
from nmt.cleaning.report import CleanReport, escaped
from nmt.cleaning.tsv_writer import format_tsv
from nmt.cleaning.workers import Block, Workers
from nmt.data.config import CorpusConfig
from nmt.data.filters import language_id
from nmt.data.filters.duplicates import HashSet
from nmt.data.filters.rules import Rules
from nmt.errors import UserError, unknown
from nmt.formats.overwrite_guard import reject_model_file
from nmt.io.files import catch_write_errors
from nmt.io.lines import check_standard_input
from nmt.io.outputs import check_outputs, open_output
from nmt.io.pairs import Pair, PairRow, is_column_pair
from nmt.log import log
from nmt.options import check_options, path_list
from nmt.text.languages import base_language, describe_language, real_language

if TYPE_CHECKING:
    from nmt.cleaning.model_filter import ModelFilter

_MAX_WORKERS = 8  # one process reads and writes for them all
_PAIRS_PER_WORKER = 20_000  # fewer are not worth its start
_RejectedWriter = Callable[[list[tuple[PairRow, str]]], None]  # takes rows and their reasons
_INPUT_OPTIONS = ("path", "src", "tgt", "columns", "pairs")


def clean(
    data: str | Path | CorpusConfig | Iterable[Pair], output: str | Path, *, encoding: str = "utf-8", **options: Any
) -> CleanReport:
    """Write the good pairs of a file, a `CorpusConfig` or a list to `output`. It takes the options of `nmt-clean`."""
    known = [spec.name for spec in fields(CleanConfig) if spec.name != "data"]
    if unexpected := options.keys() - known:
        raise unknown("option", min(unexpected), known)
    given: Any = data
    if not isinstance(data, CorpusConfig):
        data = CorpusConfig(path=given) if isinstance(data, str | os.PathLike) else CorpusConfig(pairs=given)
    files = {name: getattr(data, name) for name in _INPUT_OPTIONS}
    languages = {name: value for name in ("source_lang", "target_lang") if (value := getattr(data, name))}
    if data != CorpusConfig(**files, **languages):
        raise UserError(f"nmt.clean takes only a corpus's {', '.join(_INPUT_OPTIONS)} and languages; remove the rest")
    config = CleanConfig(data=InputConfig(**files, encoding=encoding), **languages | options)
    return clean_corpus(replace(config, output=output))  # type: ignore[arg-type]


def clean_corpus(config: CleanConfig) -> CleanReport:
    _check(config)
    report, skip = CleanReport(), path_list(config.skip)
    with ExitStack() as stack:
        output = stack.enter_context(open_output(os.fspath(config.output)))
        write_rejected = stack.enter_context(_open_rejected(config.rejected))
        test_texts = read_test_sets(path_list(config.test_sets), config.data.columns)
        model = _load_model(config, stack) if config.model else None
        corpus = Corpus(config, stack)
        if not corpus.size:
            raise UserError("the corpus has no pairs; check data.path, or data.src and data.tgt")
        count = config.workers or min(usable_cores(), _MAX_WORKERS, corpus.size // _PAIRS_PER_WORKER + 1)
        workers = Workers(count, stack)
        languages = base_language(config.source_lang), base_language(config.target_lang)
        rules = Rules(Block(corpus.sample).pairs(), languages, skip, test_texts)
        sample = _apply_last_rules(workers.apply(rules, map(Block, in_blocks(corpus.sample))), HashSet(), None)
        rules.learn_alignment(passed := [pair for block in sample for pair in block.pairs()])
        _describe(rules, config)
        if model:
            model.calibrate(passed)
        blocks = workers.apply(rules, map(Block, corpus.blocks()))
        bar = stack.enter_context(tqdm(total=corpus.size, unit=" pairs", leave=False, delay=1, disable=None))
        finished = _apply_last_rules(blocks, None if "duplicate" in skip else HashSet(), model)
        with catch_write_errors(config.output):  # or the error would name the file that was opened last
            output.writelines(format_tsv(_record(finished, report, write_rejected, bar)))
    log.info(report)
    _explain_losses(report, config)
    return report


def _check(config: CleanConfig) -> None:
    check_options(config)
    data = config.data
    inputs = [(f"data.{name}", path) for name in ("path", "src", "tgt") if (path := getattr(data, name))]
    if [name for name, _ in inputs] not in (
        [[]] if data.pairs is not None else [["data.path"], ["data.src", "data.tgt"]]
    ):
        raise UserError("give either data.path for one TSV, CSV, JSON Lines, M2 or TMX file, or data.src and data.tgt")
    if data.columns is not None and not (data.path and is_column_pair(data.columns)):
        raise UserError("data.columns takes two columns of data.path, by name or counted from 1: [en,de] or [2,1]")
    for key in ("source_lang", "target_lang"):
        if (language := getattr(config, key)) is not None:
            real_language(key, language)
    for key in ("min_score", "source_prefix", "devices"):
        if not config.model and getattr(config, key) != getattr(CleanConfig, key):
            raise UserError(f"{key} has no effect without model; give a model, or remove it")
    inputs += [("test_sets", path) for path in path_list(config.test_sets)]
    check_standard_input(inputs)
    if not config.output or config.output == config.rejected:
        raise UserError("output needs a file of its own, or - for standard output; choose another output")
    outputs = [(key, path) for key in ("output", "rejected") if (path := getattr(config, key))]
    for key, path in outputs:
        reject_model_file(key, path)
    check_outputs(inputs, outputs)


def _load_model(config: CleanConfig, stack: ExitStack) -> "ModelFilter":
    from nmt.cleaning.model_filter import ModelFilter  # late, so that the rules alone never wait for torch

    return ModelFilter(config, stack)


def _describe(rules: Rules, config: CleanConfig) -> None:
    """Say what was detected, and which rules cannot work."""
    skip = path_list(config.skip)
    if "language" not in skip and not language_id.is_installed():
        log.warning("Languages are not checked, since pycld2 is missing; run pip install pycld2.")
    elif "language" not in skip:
        for side, language in zip(("source", "target"), rules.languages, strict=True):
            if not language:
                log.warning(f"The {side}s have no clear language, so it is not checked; give {side}_lang.")
            elif not language_id.can_identify(language):
                log.info(f"The identifier does not know {describe_language(language)}, so it is not checked.")
            elif not getattr(config, f"{side}_lang"):
                log.info(f"Detected {side}_lang={describe_language(language)}.")
    if rules.is_monolingual:
        log.info("Both sides are in one language, as for a corrector, so copies are kept.")
    if rules.alignment and not rules.alignment.finds_misaligned and "misaligned" not in skip:
        log.warning(
            "Misaligned pairs are not looked for, since the sample does not show which words translate each other. "
            "The corpus is too small for that, or most of it is misaligned."
        )


def _apply_last_rules(blocks: Iterable[Block], seen: HashSet | None, model: "ModelFilter | None") -> Iterator[Block]:
    """Only a pair that is kept makes a later one a duplicate."""
    for block in blocks:
        if model:
            if seen:  # spares the model some work
                block.reject("duplicate", seen.contains(block.hashes[block.kept()]))
            block.reject("model", model.rejects(block.pairs()))
        if seen:
            block.reject("duplicate", ~seen.add(block.hashes[block.kept()]))
        yield block


@contextmanager
def _open_rejected(path: str | None) -> Iterator[_RejectedWriter]:
    if not path:
        yield lambda rows: None
        return

    def write(rows: list[tuple[PairRow, str]]) -> None:
        with catch_write_errors(path):
            file.writelines("\t".join([*escaped(row), reason, f"{row.number}\n"]) for row, reason in rows)

    with open_output(os.fspath(path)) as file:
        yield write


def _record(blocks: Iterable[Block], report: CleanReport, write_rejected: _RejectedWriter, bar: tqdm) -> Iterator[Pair]:
    """Count all rows, write those that are rejected, and yield the others."""
    for block in blocks:
        rejected = [(row, reason) for row, reason in zip(block.rows, block.reasons, strict=True) if reason]
        for row, reason in rejected:
            report.count_rejected(row, reason)
        write_rejected(rejected)
        report.kept += len(block.rows) - len(rejected)
        yield from block.pairs()
        bar.update(len(block.rows))


def _explain_losses(report: CleanReport, config: CleanConfig) -> None:
    """So many rejections suggest a wrong option."""
    total = report.kept + report.rejected.total()
    if report.rejected["language"] > 0.75 * total:
        log.warning("Most pairs seem to be in other languages. Check source_lang, target_lang and the sides' order.")
    if report.rejected["malformed"] > 0.25 * total:
        log.warning(f"Many rows are malformed. If the text is not {config.data.encoding}, set data.encoding.")
