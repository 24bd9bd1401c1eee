"""From text files to a folder of token ids, which is used again while the inputs are unchanged."""

import hashlib
import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from tqdm import tqdm

from nmt.data.config import DataConfig, default_vocab_size
from nmt.data.corpus import Pair, check_corpus, checksum_bytes, read_pairs
from nmt.data.lines import is_rereadable
from nmt.data.spool import Spool
from nmt.data.store import Sentences, SentenceWriter
from nmt.data.subwords import train_tokenizers
from nmt.data.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.files import parse_versioned, write_json
from nmt.log import log

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_SAMPLE_CHARACTERS = 40_000_000  # the most text that SentencePiece is trained on
_MOST_HELD_OUT = 1000


@dataclass(frozen=True)
class PreparedData:
    tokenizers: Tokenizers
    source: Sentences
    target: Sentences
    valid: list[Pair]
    longest_source: int  # in tokens, without EOS
    texts: dict[str, str]  # what identifies the text of each corpus, wherever its files lie


def check_data(config: DataConfig) -> None:
    check_corpus(config.train, "data.train")
    if config.valid.files() or config.valid.columns:
        check_corpus(config.valid, "data.valid")
    if config.target_tokenizer and not config.tokenizer:
        raise UserError("data.target_tokenizer needs data.tokenizer too, for the source side")


def prepare(
    config: DataConfig, folder: Path, tokenizers: Tokenizers | None = None, expected: dict[str, str] | None = None
) -> PreparedData:
    """Fill `folder` if need be, and open it.

    Tokenizers are trained unless they are given. Text that is not the `expected` is refused before anything is written.
    """
    folder.mkdir(exist_ok=True)
    stamps = _stamps(config)
    manifest = _reusable_manifest(config, folder, tokenizers)
    if manifest and stamps and manifest["stamps"] == stamps:
        _check_texts(manifest["texts"], expected)
        log.info(f"Using the prepared data in {folder}.")
        return _open(folder, manifest)

    valid = _read_valid(config)
    log.info("Reading the training data.")
    with TemporaryFile(dir=folder) as scratch:
        spool = Spool(read_pairs(config.train, "data.train", config.encoding), scratch)
        texts = {"data.train": f"{spool.size} pairs, checksum {spool.digest}", "data.valid": _describe(valid)}
        _check_texts(texts, expected)
        if not manifest or manifest["texts"] != texts:
            (folder / _MANIFEST).unlink(missing_ok=True)
            manifest = _build(config, folder, spool, valid, tokenizers)
    manifest |= {"texts": texts, "stamps": stamps}
    write_json(folder / _MANIFEST, manifest)  # last, so that unfinished work is never taken for finished
    return _open(folder, manifest)


def open_prepared(folder: Path) -> PreparedData | None:
    """What `prepare` has left in `folder`, if it has finished there."""
    path = folder / _MANIFEST
    return _open(folder, parse_versioned(path.read_bytes(), path, FORMAT_VERSION)) if path.exists() else None


def _stamps(config: DataConfig) -> list[Any] | None:
    """What tells, without reading them, that the files and the way to read them are unchanged. Pipes have none."""
    stamps: list[Any] = [config.encoding]
    for corpus in (config.train, config.valid):
        stamps.append(corpus.columns and list(corpus.columns))
        for path in corpus.files():
            if not is_rereadable(path):
                return None
            status = Path(path).stat()
            stamps.append([str(Path(path).resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return stamps


def _vocabulary_settings(config: DataConfig) -> dict[str, Any]:
    return {"vocab_size": config.vocab_size, "joint_vocab": config.joint_vocab}


def _reusable_manifest(config: DataConfig, folder: Path, tokenizers: Tokenizers | None) -> dict[str, Any] | None:
    """The folder's manifest, if its token ids are what these settings would make of the same text."""
    path = folder / _MANIFEST
    if not path.exists():
        return None
    manifest = parse_versioned(path.read_bytes(), path, FORMAT_VERSION)
    if tokenizers:
        same_pieces = manifest["tokenizer_digest"] == tokenizers.digest()
    else:
        same_pieces = manifest["trained_with"] == _vocabulary_settings(config)
    return manifest if same_pieces and manifest["max_length"] == config.max_length else None


def _read_valid(config: DataConfig) -> list[Pair] | None:
    if not config.valid.files():
        return None
    pairs = list(read_pairs(config.valid, "data.valid", config.encoding))
    if not any(all(pair) for pair in pairs):
        raise UserError("data.valid has no pair with text on both sides; leave it out to hold out training pairs")
    return pairs


def _describe(valid: list[Pair] | None) -> str:
    if valid is None:
        return "held out"
    pairs = [pair for pair in valid if any(pair)]
    return f"{len(pairs)} pairs, checksum {hashlib.sha256(checksum_bytes(pairs)).hexdigest()[:16]}"


def _check_texts(texts: dict[str, str], expected: dict[str, str] | None) -> None:
    for key, text in texts.items():
        if expected and expected[key] != text:
            raise UserError(
                f"the run in this out folder has other data: {key} was {expected[key]}, and is now {text}; "
                "choose another out, with init= to start from this model"
            )


def _build(
    config: DataConfig, folder: Path, spool: Spool, valid: list[Pair] | None, tokenizers: Tokenizers | None
) -> dict[str, Any]:
    if not spool.size:
        raise UserError(f"data.train has no pair with text on both sides ({spool.empty} are empty); check its files")
    if spool.empty:
        log.info(f"Skipped {spool.empty} training pairs with an empty side.")
    training = np.ones(spool.size, dtype=bool)
    if valid is None:
        if spool.size < 2:
            raise UserError("data.train has one pair, too few to hold any out; give data.valid")
        training = ~spool.draw(min(max(spool.size // 20, 1), _MOST_HELD_OUT))
        valid = spool.pairs(~training)
        log.info(f"No data.valid was given, so {len(valid)} training pairs are held out for validation.")
    trained_with = None if tokenizers else _vocabulary_settings(config)
    if tokenizers is None:
        sample = spool.pairs(training & spool.draw(spool.size * _SAMPLE_CHARACTERS // spool.characters))
        log.info(f"Training SentencePiece on {len(sample)} pairs.")
        tokenizers = train_tokenizers(sample, config.vocab_size or default_vocab_size(spool.size), config.joint_vocab)
        del sample
    write_json(folder / "valid.json", valid)
    return {
        "format_version": FORMAT_VERSION,
        "longest_source": _write_tokens(spool, training, tokenizers, config.max_length, folder),
        "max_length": config.max_length,
        "tokenizer": tokenizers.save(folder),
        "tokenizer_digest": tokenizers.digest(),
        "trained_with": trained_with,
    }


def _write_tokens(spool: Spool, training: np.ndarray, tokenizers: Tokenizers, max_length: int, folder: Path) -> int:
    """Store the pairs that are short enough. Returns the length of the longest source among them."""
    log.info(f"Tokenising {training.sum()} pairs.")
    too_long = longest = 0
    with (
        closing(SentenceWriter(folder / "source", tokenizers.source.vocabulary)) as source_writer,
        closing(SentenceWriter(folder / "target", tokenizers.target.vocabulary)) as target_writer,
        tqdm(total=int(training.sum()), unit=" pairs", leave=False, delay=1, disable=None) as bar,
    ):
        for block in spool.blocks(training):
            sources = tokenizers.source.encode([source for source, _ in block])
            targets = tokenizers.target.encode([target for _, target in block])
            kept = [row for row in range(len(block)) if max(len(sources[row]), len(targets[row])) <= max_length]
            source_writer.append([sources[row] for row in kept])
            target_writer.append([targets[row] for row in kept])
            bar.update(len(block))
            too_long += len(block) - len(kept)
            longest = max([longest, *(len(sources[row]) for row in kept)])
    if too_long == training.sum():
        raise UserError(f"all {too_long} training pairs are longer than data.max_length={max_length} tokens; raise it")
    if too_long:
        log.info(f"Skipped {too_long} training pairs longer than data.max_length={max_length} tokens.")
    return longest


def _open(folder: Path, manifest: dict[str, Any]) -> PreparedData:
    try:
        tokenizers = Tokenizers.load(folder, manifest["tokenizer"])
        source = Sentences.open(folder / "source", tokenizers.source.vocabulary)
        target = Sentences.open(folder / "target", tokenizers.target.vocabulary)
        valid = [tuple(pair) for pair in json.loads((folder / "valid.json").read_bytes())]
    except (OSError, ValueError, UserError) as error:
        raise UserError(f"{folder} is damaged ({error}); delete it, and it will be made again") from None
    return PreparedData(tokenizers, source, target, valid, manifest["longest_source"], manifest["texts"])
