"""Turning the input into a folder of tokens (skip-gram) or shards (Swivel), or reusing one that matches."""

from hashlib import sha256
from pathlib import Path
from typing import Any

from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizer
from nmt.embed.config import EmbedConfig
from nmt.embed.corpus import read_text
from nmt.embed.prepared import PreparedWriter, explain_damage, read_manifest, verify
from nmt.embed.skipgram import tokens
from nmt.embed.swivel import shards
from nmt.embed.swivel.cooccurrences import ShardGrid, count_cooccurrences
from nmt.embed.swivel.external_sort import entries_that_fit, external_sort
from nmt.embed.swivel.glove import import_glove
from nmt.embed.swivel.shards import Cooccurrences, ShardedMatrix, write_shards
from nmt.embed.swivel.spark import count_on_spark
from nmt.embed.vocabulary import WordSplitter
from nmt.embed.work_folder import changed_run_error
from nmt.errors import UserError, describe_changes
from nmt.formats.model_folder import load_spec
from nmt.formats.resolve import find_model
from nmt.io.checksums import file_checksum
from nmt.io.lines import input_exists, is_rereadable
from nmt.io.migrations import migrate_embed_inputs
from nmt.log import log


def prepare(config: EmbedConfig, folder: Path, resumes: bool) -> dict[str, Any]:
    """Return the folder's manifest. Finished shards in `swivel.shards` are never replaced."""
    kind, swivel = shards.KIND if config.method == "swivel" else tokens.KIND, config.swivel
    paths = config.input or [str(path) for path in (swivel.glove_counts, swivel.glove_vocab) if path]
    if not paths:
        if manifest := read_manifest(folder, kind):
            verify(folder, manifest)
        ShardedMatrix(folder)  # rejects an unfinished folder
        return manifest or {}
    if missing := [path for path in paths if not (swivel.spark or input_exists(path))]:
        raise UserError(f"cannot read {missing[0]}: No such file or directory")  # before hours of counting
    splitter = WordSplitter(config.split, config.lowercase, _load_tokenizer(config))
    origin: dict[str, Any] = {"settings": _settings(config, splitter)}
    origin["files"] = [_fingerprint(path, swivel.spark) for path in paths]
    if manifest := read_manifest(folder, kind):
        stats = [(path, Path(path).stat() if is_rereadable(path) else None) for path in paths]
        with explain_damage(folder):
            changes = describe_changes(manifest["origin"]["settings"], origin["settings"])
            is_same = not changes and migrate_embed_inputs(manifest, stats, origin["files"]) == origin["files"]
        unread = [path for path, stat in stats if stat is None]
        if is_same and (not unread or (resumes and swivel.shards)):
            if unread:
                log.warning(f"{unread[0]} is not read again: the run continues with the counts in {folder}.")
            verify(folder, manifest)
            return manifest
        if swivel.shards:
            raise UserError(
                f"{folder} already holds shards: {changes or 'the input may have changed since'}; to train on them, "
                "give no input, or to count again, choose another swivel.shards"
            )
        if changes and resumes:
            raise changed_run_error(folder.parent, changes)
    with PreparedWriter(folder, kind).writing() as writer:
        if config.method == "skipgram":
            tokens.write_tokens(writer, *read_text(config, splitter, writer.scratch), origin)
        elif swivel.spark:
            with count_on_spark(config, splitter) as counts:
                write_shards(writer, counts, origin)
        elif swivel.glove_counts:
            write_shards(writer, import_glove(config, writer.scratch), origin)
        else:
            write_shards(writer, _count_locally(config, splitter, writer.scratch), origin)
    return read_manifest(folder, kind) or {}


def _count_locally(config: EmbedConfig, splitter: WordSplitter, scratch: Path) -> Cooccurrences:
    words, text = read_text(config, splitter, scratch)
    grid, entries = ShardGrid.for_words(len(words), config.swivel.shard_size), entries_that_fit(config.memory_mb)
    cells = count_cooccurrences(text, grid, config.window or 1, entries)
    return Cooccurrences(words, grid, external_sort(cells, scratch, entries))


def _load_tokenizer(config: EmbedConfig) -> Tokenizer | None:
    if not config.tokenizer:
        return None
    if Path(config.tokenizer).is_file():
        return SentencePieceTokenizer.load(config.tokenizer)
    tokenizers = load_spec(find_model(config.tokenizer), allow_code=True).tokenizers  # a spec alone runs no code
    return tokenizers.source if config.side == "source" else tokenizers.target


def _settings(config: EmbedConfig, splitter: WordSplitter) -> dict[str, Any]:
    settings = {key: getattr(config, key) for key in ("min_count", "max_words", "split", "lowercase", "encoding")}
    settings["tokenizer"] = splitter.tokenizer and f"checksum {sha256(splitter.tokenizer.to_bytes()).hexdigest()[:16]}"
    if config.method == "swivel":
        settings |= {"window": config.window if config.input else None, "swivel.shard_size": config.swivel.shard_size}
    return settings


def _fingerprint(path: str, is_for_spark: bool) -> str | None:
    """Return a file's checksum, the name of a folder or URL for Spark, or None for a pipe."""
    if not is_rereadable(path):
        return path if is_for_spark else None
    try:
        return file_checksum(Path(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
