"""From the input to a folder of tokens or shards, unless it is already there."""

from hashlib import sha256
from pathlib import Path
from typing import Any

from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizer
from nmt.embed.config import EmbedConfig
from nmt.embed.corpus import read_text
from nmt.embed.prepared import Preparation, read_manifest, reading, verify
from nmt.embed.skipgram import tokens
from nmt.embed.swivel import shards
from nmt.embed.swivel.cooccurrences import Grid, count_windows
from nmt.embed.swivel.external_sort import capacity, tally
from nmt.embed.swivel.glove import import_glove
from nmt.embed.swivel.shards import Counts, Shards, write_shards
from nmt.embed.swivel.spark import count_on_spark
from nmt.embed.vocabulary import Splitter
from nmt.embed.work_folder import another_run
from nmt.errors import UserError, describe_changes
from nmt.formats.model_folder import load_spec
from nmt.formats.resolve import find_model
from nmt.io.checksums import file_checksum
from nmt.io.lines import input_exists, is_rereadable
from nmt.log import log


def prepare(config: EmbedConfig, folder: Path, resumes: bool) -> dict[str, Any]:
    """Returns the manifest. Shards that the user keeps are never replaced."""
    kind, swivel = shards.KIND if config.method == "swivel" else tokens.KIND, config.swivel
    paths = config.input or [str(path) for path in (swivel.glove_counts, swivel.glove_vocab) if path]
    if not paths:
        if manifest := read_manifest(folder, kind):
            verify(folder, manifest)
        Shards(folder)  # which refuses a folder that is unfinished
        return manifest or {}
    if missing := [path for path in paths if not (swivel.spark or input_exists(path))]:
        raise UserError(f"cannot read {missing[0]}: No such file or directory")  # now, not after hours of the others
    splitter = Splitter(config.split, config.lowercase, _tokenizer(config))
    origin: dict[str, Any] = {"settings": _settings(config, splitter)}
    origin["files"] = [_fingerprint(path, swivel.spark) for path in paths]
    if manifest := read_manifest(folder, kind):
        files = origin["files"] if manifest["format_version"] > 1 else list(map(_stamp, paths))
        with reading(folder):
            changes = describe_changes(manifest["origin"]["settings"], origin["settings"])
            is_same = not changes and manifest["origin"]["files"] == files
        unread = [path for path in paths if not is_rereadable(path)]
        if is_same and (not unread or (resumes and swivel.shards)):
            if unread:
                log.warning(f"{unread[0]} is not read again: the run goes on with the counts in {folder}.")
            verify(folder, manifest)
            return manifest
        if swivel.shards:
            raise UserError(
                f"{folder} already holds shards: {changes or 'the input may have changed since'}; to train on them, "
                "give no input, or to count again, choose another swivel.shards"
            )
        if changes and resumes:
            raise another_run(folder.parent, changes)
    with Preparation(folder, kind).started() as preparation:
        if config.method == "skipgram":
            tokens.write_tokens(preparation, *read_text(config, splitter, preparation.scratch), origin)
        elif swivel.spark:
            with count_on_spark(config, splitter) as counts:
                write_shards(preparation, counts, origin)
        elif swivel.glove_counts:
            write_shards(preparation, import_glove(config, preparation.scratch), origin)
        else:
            write_shards(preparation, _count_here(config, splitter, preparation.scratch), origin)
    return read_manifest(folder, kind) or {}


def _count_here(config: EmbedConfig, splitter: Splitter, scratch: Path) -> Counts:
    words, text = read_text(config, splitter, scratch)
    grid, entries = Grid.for_words(len(words), config.swivel.shard_size), capacity(config.memory_mb)
    return Counts(words, grid, tally(count_windows(text, grid, config.window or 1, entries), scratch, entries))


def _tokenizer(config: EmbedConfig) -> Tokenizer | None:
    if not config.tokenizer:
        return None
    if Path(config.tokenizer).is_file():
        return SentencePieceTokenizer.load(config.tokenizer)
    both = load_spec(find_model(config.tokenizer), allow_code=True).tokenizers  # a spec alone runs no code
    return both.source if config.side == "source" else both.target


def _settings(config: EmbedConfig, splitter: Splitter) -> dict[str, Any]:
    settings = {key: getattr(config, key) for key in ("min_count", "max_words", "split", "lowercase", "encoding")}
    settings["tokenizer"] = splitter.tokenizer and f"checksum {sha256(splitter.tokenizer.to_bytes()).hexdigest()[:16]}"
    if config.method == "swivel":
        settings |= {"window": config.window if config.input else None, "swivel.shard_size": config.swivel.shard_size}
    return settings


def _fingerprint(path: str, is_for_spark: bool) -> str | None:
    """A file's checksum. A folder or an address has only its name, and a pipe has nothing."""
    if not is_rereadable(path):
        return path if is_for_spark else None
    try:
        return file_checksum(Path(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _stamp(path: str) -> list[Any] | None:
    """What a manifest of version 1 has in place of a fingerprint."""
    if not is_rereadable(path):
        return None
    status = Path(path).stat()
    return [Path(path).name, status.st_size, status.st_mtime_ns]
