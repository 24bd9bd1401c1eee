"""Checks that reject impossible combinations of options before anything is read."""

import os
import re
from contextlib import suppress
from pathlib import Path

from nmt.embed.config import METHODS, EmbedConfig
from nmt.embed.prepared import MANIFEST, STORED_FILES
from nmt.errors import UserError
from nmt.formats.overwrite_guard import reject_model_file
from nmt.io.lines import STANDARD_STREAM
from nmt.options import check_options, walk_options

_TEXT_OPTIONS = ("window", "split", "lowercase", "tokenizer", "side")  # these control how text is counted


def non_default_options(config: EmbedConfig) -> list[str]:
    pairs = zip(walk_options(config), walk_options(type(config)()), strict=True)
    return [key for (key, _, value), (_, _, default) in pairs if value != default]


def check_config(config: EmbedConfig) -> None:
    check_options(config)
    swivel, changed = config.swivel, non_default_options(config)

    def reject(options: tuple[str, ...], reason: str) -> None:
        if unused := [key for key in changed if key in options or f"{key.partition('.')[0]}.*" in options]:
            raise UserError(f"{unused[0]} {reason}")

    for method in METHODS:
        if config.method != method:
            reject((f"{method}.*",), f"needs method={method}")
    if bool(swivel.glove_counts) != bool(swivel.glove_vocab):
        raise UserError("GloVe's counts come in two files; give both swivel.glove_counts and swivel.glove_vocab")
    if swivel.glove_counts:
        reject(("input", "swivel.spark", *_TEXT_OPTIONS), "is for text, but GloVe's files are counts; leave it out")
    elif not config.input and swivel.shards:
        counting = (*_TEXT_OPTIONS, "min_count", "max_words", "swivel.shard_size", "swivel.spark")
        reject(counting, "is for counting, and without input the existing shards are used; leave it out")
    elif not config.input:
        raise UserError("give input=FILE, the text to learn from, or vectors=FILE, to query existing vectors")
    if not (config.output or swivel.shards):
        raise UserError("give output=FILE, where the vectors will be saved")
    if config.tokenizer:
        reject(("split",), "is for words, and tokenizer splits the text into subwords; leave out one of them")
    else:
        reject(("side",), "needs tokenizer=MODEL")
    if config.skipgram.noise == "unigram":
        reject(("skipgram.batch_size",), "needs skipgram.noise=shared or batch")
    if not swivel.spark:
        reject(("swivel.spark_master",), "needs swivel.spark=true")
    if not re.fullmatch(r"yarn|\w+://.+|local(\[[\d*, ]+\]|-cluster\[.+\])?", swivel.spark_master):
        raise UserError(f"Spark has no master {swivel.spark_master!r}; give local[4], yarn or spark://HOST:7077")
    if config.output:
        _check_overwrites(config.with_defaults())


def _check_overwrites(config: EmbedConfig) -> None:
    swivel, inputs, output = config.swivel, config.input or [], Path(str(config.output)).resolve()
    check_output(str(config.output), [*inputs, swivel.glove_counts, swivel.glove_vocab, config.tokenizer])
    if swivel.spark and output.exists():
        for source in (Path(path.removeprefix("file://")).resolve() for path in inputs):
            if any(path.match(str(source)) for path in (output, *output.parents)):  # a folder, or a pattern
                raise UserError(f"output={config.output} is also read, as part of {source}; choose another name")
    if swivel.shards:
        shards = Path(swivel.shards).resolve()
        if output in (shards / name for name in STORED_FILES):
            raise UserError(f"output={config.output} belongs to the counts in {shards}; choose another name")
        if any(shards.is_relative_to(Path(f"{config.output}{end}").resolve()) for end in ("", ".work")):
            raise UserError(f"swivel.shards={swivel.shards} would be overwritten by output; choose another folder")


def check_output(output: str, sources: list[str | None]) -> None:
    path = Path(output)
    if output == STANDARD_STREAM or (path.exists() and not path.is_file()):
        raise UserError(f"output={output} is not a file; give a name such as vectors.txt or vectors.bin")
    if any(_is_same_file(path, str(source)) for source in sources if source):
        raise UserError(f"output={output} is also read; choose another name")
    reject_model_file("output", output)
    if (target := path.resolve()).name in STORED_FILES and (target.parent / MANIFEST).exists():
        raise UserError(f"output={output} belongs to the counts in {target.parent}; choose another name")


def _is_same_file(path: Path, source: str) -> bool:
    with suppress(OSError):  # either may not exist
        return os.path.samestat(path.stat(), os.fstat(0) if source == STANDARD_STREAM else Path(source).stat())
    return False
