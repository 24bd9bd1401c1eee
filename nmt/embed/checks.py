"""Refusing keys that cannot work, before anything is read."""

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

_TEXT_KEYS = ("window", "split", "lowercase", "tokenizer", "side")  # what turns text into counts


def given_keys(config: EmbedConfig) -> list[str]:
    """Those that are not at their defaults."""
    both = zip(walk_options(config), walk_options(type(config)()), strict=True)
    return [key for (key, _, value), (_, _, default) in both if value != default]


def check_config(config: EmbedConfig) -> None:
    check_options(config)
    swivel, given = config.swivel, given_keys(config)

    def refuse(keys: tuple[str, ...], reason: str) -> None:
        if idle := [key for key in given if key in keys or f"{key.partition('.')[0]}.*" in keys]:
            raise UserError(f"{idle[0]} {reason}")

    for method in METHODS:
        if config.method != method:
            refuse((f"{method}.*",), f"needs method={method}")
    if bool(swivel.glove_counts) != bool(swivel.glove_vocab):
        raise UserError("GloVe's counts come in two files; give both swivel.glove_counts and swivel.glove_vocab")
    if swivel.glove_counts:
        refuse(
            ("input", *_TEXT_KEYS, "swivel.spark"), "is for text, and GloVe's files are already counted; leave it out"
        )
    elif not config.input and swivel.shards:
        counting = (*_TEXT_KEYS, "min_count", "max_words", "swivel.shard_size", "swivel.spark")
        refuse(counting, "is for counting, and without input the shards are taken as they are; leave it out")
    elif not config.input:
        raise UserError("give input=FILE, the text to learn from, or vectors=FILE, to question vectors that exist")
    if not (config.output or swivel.shards):
        raise UserError("give output=FILE, where the vectors will be saved")
    if config.tokenizer:
        refuse(("split",), "is for words, and tokenizer cuts the text into pieces; leave out one of them")
    else:
        refuse(("side",), "needs tokenizer=MODEL")
    if config.skipgram.noise == "unigram":
        refuse(("skipgram.batch_size",), "needs skipgram.noise=shared or batch")
    if not swivel.spark:
        refuse(("swivel.spark_master",), "needs swivel.spark=true")
    if not re.fullmatch(r"yarn|\w+://.+|local(\[[\d*, ]+\]|-cluster\[.+\])?", swivel.spark_master):
        raise UserError(f"Spark has no master {swivel.spark_master!r}; give local[4], yarn or spark://HOST:7077")
    if config.output:
        sources = [*(config.completed().input or ()), swivel.glove_counts, swivel.glove_vocab, config.tokenizer]
        check_output(str(config.output), sources)
    if config.output and swivel.spark and (output := Path(config.output).resolve()).exists():
        for source in (Path(path.removeprefix("file://")).resolve() for path in config.completed().input or ()):
            if any(place.match(str(source)) for place in (output, *output.parents)):  # a folder, or a pattern
                raise UserError(f"output={config.output} is also read, as part of {source}; choose another name")
    if config.output and swivel.shards:
        shards = Path(swivel.shards).resolve()
        if Path(config.output).resolve() in (shards / name for name in STORED_FILES):
            raise UserError(f"output={config.output} belongs to the counts in {shards}; choose another name")
        if any(shards.is_relative_to(Path(f"{config.output}{end}").resolve()) for end in ("", ".work")):
            raise UserError(f"swivel.shards={swivel.shards} would be overwritten by output; choose another folder")


def check_output(output: str, sources: list[str | None]) -> None:
    path = Path(output)
    if output == STANDARD_STREAM or (path.exists() and not path.is_file()):
        raise UserError(f"output={output} is not a file; give a name such as vectors.txt or vectors.bin")
    if any(_is_read(path, str(source)) for source in sources if source):
        raise UserError(f"output={output} is also read; choose another name")
    reject_model_file("output", output)
    if (place := path.resolve()).name in STORED_FILES and (place.parent / MANIFEST).exists():
        raise UserError(f"output={output} belongs to the counts in {place.parent}; choose another name")


def _is_read(path: Path, source: str) -> bool:
    with suppress(OSError):  # either may not exist
        return os.path.samestat(path.stat(), os.fstat(0) if source == STANDARD_STREAM else Path(source).stat())
    return False
