"""From text files to a folder of token ids, which is used again while the inputs are unchanged."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from nmt.data.augmentation import Augmented
from nmt.data.batch import TokenPairs
from nmt.data.config import CorpusConfig, DataConfig
from nmt.data.corpus import Pair, check_corpus, checksum_bytes, read_entries, read_pairs
from nmt.data.extending import extend_vocabulary
from nmt.data.lines import is_rereadable
from nmt.data.m2 import Annotated, format_m2, read_m2
from nmt.data.spool import Spool
from nmt.data.store import Sentences
from nmt.data.tokenising import hold_out, learn_vocabulary, write_tokens
from nmt.data.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.files import parse_versioned, write_bytes, write_json
from nmt.log import log

# 1 had one corpus and no M2, so its manifest lacks "sizes" and "has_gold". 2 has no "tags".
# 3 has no augmented pairs after the corpora.
FORMAT_VERSION = 4
_MANIFEST, _ORIGINALS = "manifest.json", "augmented.rows"


@dataclass(frozen=True)
class PreparedData:
    tokenizers: Tokenizers
    stored: TokenPairs  # the corpora, and then the augmented pairs
    augmented: Augmented | None
    valid: list[Pair]  # stored without noise or tag
    longest_source: int  # in tokens, without EOS
    texts: dict[str, str]  # what identifies the text of each corpus, wherever its files lie
    sizes: dict[str, int]  # the pairs of each corpus to train on, in the order in which they are stored
    gold: list[Annotated] | None  # the annotators' edits of `valid`, if it came from M2

    @property
    def source(self) -> Sentences:
        """That of the corpora alone."""
        return self.stored.source.first(sum(self.sizes.values()))

    @property
    def target(self) -> Sentences:
        return self.stored.target.first(sum(self.sizes.values()))

    def corpus_rows(self) -> dict[str, range]:
        ends = accumulate(self.sizes.values())
        return {key: range(end - size, end) for (key, size), end in zip(self.sizes.items(), ends, strict=True)}


def check_data(config: DataConfig) -> None:
    for key, corpus in config.corpora().items():
        check_corpus(corpus, key)
    if not any(corpus.weight for corpus in config.corpora().values()):
        raise UserError("data.train.weight is 0, and no other corpus has a weight, so there is nothing to train on")
    if "sample_subwords" in config.valid.applied():
        raise UserError("validation never samples subwords; take sample_subwords out of data.valid.transforms")
    if config.valid.tag and not config.valid.files():
        raise UserError("data.valid.tag needs files in data.valid; leave it out, and held-out pairs get data.train.tag")
    if config.valid != CorpusConfig():
        check_corpus(config.valid, "data.valid")
    if config.target_tokenizer and not config.tokenizer:
        raise UserError("data.target_tokenizer needs data.tokenizer too, for the source side")


def prepare(
    config: DataConfig,
    folder: Path,
    tokenizers: Tokenizers | None = None,
    expected: dict[str, str] | None = None,
    extends: bool = False,
) -> PreparedData:
    """Fill `folder` if need be, and open it.

    Tokenizers are trained unless they are given, and with `extends` given ones get the characters that they lack.
    Text that is not the `expected` is refused before anything is written.
    """
    folder.mkdir(exist_ok=True)
    stamps = _stamps(config)
    manifest = _reusable_manifest(config, folder, tokenizers)
    if manifest and stamps and manifest["stamps"] == stamps:
        _check_texts(manifest["texts"], expected)
        log.info(f"Using the prepared data in {folder}.")
        return _open(folder, manifest)

    valid, gold = _read_valid(config)
    log.info("Reading the training data.")
    with ExitStack() as scratches:
        spools = {
            key: Spool(read_pairs(corpus, key, config.encoding), scratches.enter_context(TemporaryFile(dir=folder)))
            for key, corpus in config.corpora().items()
        }
        texts = {key: f"{spool.size} pairs, checksum {spool.digest}" for key, spool in spools.items()}
        texts["data.valid"] = _describe(valid, gold)
        _check_texts(texts, expected)
        if not manifest or manifest["texts"] != texts:
            (folder / _MANIFEST).unlink(missing_ok=True)
            manifest = _build(config, folder, spools, valid, tokenizers, extends) | {"has_gold": bool(gold)}
            if gold:
                write_bytes(folder / "valid.m2", "".join(map(format_m2, gold)).encode())
    manifest |= {"texts": texts, "stamps": stamps}
    write_json(folder / _MANIFEST, manifest)  # last, so that unfinished work is never taken for finished
    return _open(folder, manifest)


def open_prepared(folder: Path) -> PreparedData | None:
    """What `prepare` has left in `folder`, if it has finished there."""
    path = folder / _MANIFEST
    return _open(folder, parse_versioned(path.read_bytes(), path, FORMAT_VERSION)) if path.exists() else None


def _stamps(config: DataConfig) -> list[Any] | None:
    """What tells, without reading them, that the files and the way to read them are unchanged. Pipes have none."""
    stamps: list[Any] = [config.encoding, *sorted(config.mix)]
    for corpus in (*config.corpora().values(), config.valid):
        stamps += [corpus.columns and list(corpus.columns), *corpus.applied()]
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
    same_pairs = manifest["max_length"] == config.max_length and manifest.get("tags", {}) == config.tags()
    same_augmentation = manifest.get("copy_augmentation", 0) == (config.copy_augmentation or 0)
    return manifest if same_pieces and same_pairs and same_augmentation else None


def _read_valid(config: DataConfig) -> tuple[list[Pair] | None, list[Annotated]]:
    """From M2, the pairs are the first annotator's."""
    if not config.valid.files():
        return None, []
    entries = list(read_entries(config.valid, "data.valid", config.encoding))
    pairs = [(one.source, one.corrected()[0]) if isinstance(one, Annotated) else one for one in entries]
    if not any(all(pair) for pair in pairs):
        raise UserError("data.valid has no pair with text on both sides; leave it out to hold out training pairs")
    return pairs, [one for one in entries if isinstance(one, Annotated)]


def _describe(valid: list[Pair] | None, gold: list[Annotated]) -> str:
    if valid is None:
        return "held out"
    pairs = [pair for pair in valid if any(pair)]
    content = checksum_bytes(pairs) + "".join(map(format_m2, gold)).encode()
    return f"{len(pairs)} pairs, checksum {hashlib.sha256(content).hexdigest()[:16]}"


def _check_texts(texts: dict[str, str], expected: dict[str, str] | None) -> None:
    if not expected:
        return
    for key in texts | expected:
        before, now = expected.get(key, "not given"), texts.get(key, "not given")
        if before != now:
            raise UserError(
                f"the run in this out folder has other data: {key} was {before}, and is now {now}; "
                "choose another out, with init= to start from this model"
            )


def _build(
    config: DataConfig,
    folder: Path,
    spools: dict[str, Spool],
    valid: list[Pair] | None,
    tokenizers: Tokenizers | None,
    extends: bool,
) -> dict[str, Any]:
    for key, spool in spools.items():
        if not spool.size:
            raise UserError(f"{key} has no pair with text on both sides ({spool.empty} are empty); check its files")
        if spool.empty:
            log.info(f"Skipped {spool.empty} training pairs with an empty side, in {key}.")
    if valid is None:
        valid = hold_out(spools)
    trained_with = None if tokenizers else _vocabulary_settings(config)
    if tokenizers and extends:
        tokenizers = extend_vocabulary(tokenizers, spools, config)
    tokenizers = tokenizers or learn_vocabulary(spools.values(), config)
    write_json(folder / "valid.json", valid)
    sizes, longest_source, originals = write_tokens(spools, tokenizers, config, folder)
    write_bytes(folder / _ORIGINALS, np.array(originals, "<i8").tobytes())
    return {
        "format_version": FORMAT_VERSION,
        "sizes": sizes,
        "longest_source": longest_source,
        "max_length": config.max_length,
        "tags": config.tags(),
        "copy_augmentation": config.copy_augmentation or 0,
        "tokenizer": tokenizers.save(folder),
        "tokenizer_digest": tokenizers.digest(),
        "trained_with": trained_with,
    }


def _open(folder: Path, manifest: dict[str, Any]) -> PreparedData:
    try:
        tokenizers = Tokenizers.load(folder, manifest["tokenizer"])
        source = Sentences.open(folder / "source", tokenizers.source.vocabulary)
        target = Sentences.open(folder / "target", tokenizers.target.vocabulary)
        valid = [tuple(pair) for pair in json.loads((folder / "valid.json").read_bytes())]
        gold = list(read_m2(str(folder / "valid.m2"))) if manifest.get("has_gold") else None
        sizes, rate = manifest.get("sizes", {"data.train": len(source)}), manifest.get("copy_augmentation", 0)
        originals = np.fromfile(folder / _ORIGINALS, "<i8") if rate else np.zeros(0)
        if (pairs := sum(sizes.values())) + len(originals) != len(source):
            raise ValueError(f"it should hold {pairs + len(originals)} pairs, not {len(source)}")
    except (OSError, ValueError, UserError) as error:
        raise UserError(f"{folder} is damaged ({error}); delete it, and it will be made again") from None
    stored, augmented = TokenPairs(source, target), Augmented(pairs, originals, rate) if len(originals) else None
    return PreparedData(
        tokenizers, stored, augmented, valid, manifest["longest_source"], manifest["texts"], sizes, gold
    )
