"""From text files to a folder of token ids, which is used again while the inputs are unchanged."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import numpy as np

from nmt.checksums import file_checksums, read_manifest, verify_files, write_manifest
from nmt.data.augmentation import Augmented
from nmt.data.batch import TokenPairs
from nmt.data.config import CorpusConfig, DataConfig
from nmt.data.corpus import Pair, check_corpus, checksum_bytes, read_entries, read_pairs
from nmt.data.extending import extend_vocabulary
from nmt.data.held_out import hold_out, warn_of_overlap
from nmt.data.lines import is_rereadable
from nmt.data.m2 import Annotated, format_m2, read_m2
from nmt.data.spool import Spool
from nmt.data.store import Sentences
from nmt.data.tokenising import learn_vocabulary, write_tokens
from nmt.data.tokenizer import FILES, Tokenizers
from nmt.errors import DamagedFileError, UserError
from nmt.files import write_bytes, write_json, writing
from nmt.log import log

# 1 had one corpus and no M2, so its manifest lacks "sizes" and "has_gold". 2 has no "tags".
# 3 has no augmented pairs after the corpora, and no checksums.
FORMAT_VERSION = 4
MANIFEST, _ORIGINALS, _SCRATCH = "manifest.json", "augmented.rows", ".nmt-scratch-"
_TOKEN_FILES = [f"{side}.{kind}" for side in ("source", "target") for kind in ("tokens", "offsets")]
CONTENTS = (*_TOKEN_FILES, _ORIGINALS, "valid.json", "valid.m2", *chain.from_iterable(FILES.values()))
_UNFINISHED = {"format_version": FORMAT_VERSION, "is_unfinished": True}  # a manifest that only claims the folder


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
    for key, corpus in config.further_valid().items():
        check_corpus(corpus, key)
        if not {"noise", "sample_subwords"}.isdisjoint(corpus.applied()) or corpus.weight != 1:
            raise UserError(f"{key} is scored as it is; give it real pairs, with no noise, sampling or weight")
    if config.target_tokenizer and not config.tokenizer:
        raise UserError("data.target_tokenizer needs data.tokenizer too, for the source side")


def prepare(
    config: DataConfig,
    folder: Path,
    tokenizers: Tokenizers | None = None,
    expected: dict[str, str] | None = None,
    extends: bool = False,
    others: Sequence[Path] = (),
) -> PreparedData:
    """Fill `folder` if need be, and open it.

    Tokenizers are trained unless they are given, and with `extends` given ones get the characters that they lack.
    Text that is not the `expected` is refused before anything is written.
    If one of the `others` holds the very data, it is copied from there.
    """
    folder.mkdir(exist_ok=True)
    stamps = _stamps(config)

    def reusable(place: Path) -> dict[str, Any] | None:
        manifest = _read_manifest(place)
        # Data from before there were checksums may train on repeats of its held-out pairs.
        may_leak = manifest and "file_checksums" not in manifest and not (expected or config.valid.files())
        return manifest if manifest and not may_leak and _fits(manifest, config, tokenizers, extends) else None

    manifest = reusable(folder)
    for other in others if stamps and not manifest else ():
        with suppress(UserError, OSError):  # what is wrong there is for its own run to tell
            if (found := reusable(other)) and found["stamps"] == stamps and "file_checksums" in found:
                manifest = _copy(other, folder, found)
                break
    if manifest and stamps and manifest["stamps"] == stamps:
        _check_texts(manifest["texts"], expected)
        _verify(folder, manifest)
        log.info(f"Using the prepared data in {folder}.")
        return _open(folder, manifest)

    valid, gold = read_valid(config.valid, "data.valid", config.encoding) if config.valid.files() else (None, [])
    log.info("Reading the training data.")
    with writing(folder), _scratch_in(folder) as scratch, ExitStack() as files:
        spools = {
            key: Spool(read_pairs(corpus, key, config.encoding), files.enter_context(TemporaryFile(dir=scratch)))
            for key, corpus in config.corpora().items()
        }
        texts = {key: f"{spool.size} pairs, checksum {spool.digest}" for key, spool in spools.items()}
        texts["data.valid"] = describe_valid(valid, gold)
        _check_texts(texts, expected)
        if manifest and manifest["texts"] == texts:
            _verify(folder, manifest)
        else:
            manifest = _build(config, scratch, spools, valid, tokenizers, extends) | {"has_gold": bool(gold)}
            if gold:
                write_bytes(scratch / "valid.m2", "".join(map(format_m2, gold)).encode())
            manifest["file_checksums"] = file_checksums(scratch, _contents(scratch))
        _move_in(scratch, folder, manifest := manifest | {"texts": texts, "stamps": stamps})
    return _open(folder, manifest)


def open_prepared(folder: Path) -> PreparedData | None:
    """What `prepare` has left in `folder`, if it has finished there."""
    return _open(folder, manifest) if (manifest := _read_manifest(folder)) else None


def _cure(folder: Path) -> str:
    return f"delete the folder {folder}, and it will be made again"


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / MANIFEST
    manifest = read_manifest(path, FORMAT_VERSION, _cure(folder)) if path.exists() else _UNFINISHED
    return None if manifest.get("is_unfinished") else manifest


def _verify(folder: Path, manifest: dict[str, Any]) -> None:
    verify_files(folder, manifest.get("file_checksums", {}), _cure(folder))


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    for stale in folder.glob(f"{_SCRATCH}*"):  # of a process that was killed
        shutil.rmtree(stale, ignore_errors=True)
    with TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
        yield Path(scratch)


def _contents(folder: Path) -> list[str]:
    return [name for name in CONTENTS if (folder / name).exists()]


def _copy(other: Path, folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    with _scratch_in(folder) as scratch:
        for name in manifest["file_checksums"]:
            shutil.copyfile(other / name, scratch / name)
        _verify(scratch, manifest)
        _move_in(scratch, folder, manifest)
    return manifest


def _move_in(scratch: Path, folder: Path, manifest: dict[str, Any]) -> None:
    """If `folder` was deleted meanwhile, and made anew by another run, `scratch` has gone, and nothing is written."""
    write_manifest(scratch / MANIFEST, manifest)
    if names := _contents(scratch):
        write_manifest(folder / MANIFEST, _UNFINISHED)
    for name in (*names, MANIFEST):  # the manifest last, so that unfinished work is never taken for finished
        (scratch / name).replace(folder / name)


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


def _fits(manifest: dict[str, Any], config: DataConfig, tokenizers: Tokenizers | None, extends: bool) -> bool:
    """Whether its token ids are what these settings would make of the same text."""
    if tokenizers:
        same_pieces = manifest.get("extended_from" if extends else "tokenizer_digest") == tokenizers.digest()
    else:
        same_pieces = manifest["trained_with"] == _vocabulary_settings(config)
    same_pairs = manifest["max_length"] == config.max_length and manifest.get("tags", {}) == config.tags()
    same_augmentation = manifest.get("copy_augmentation", 0) == (config.copy_augmentation or 0)
    return bool(same_pieces and same_pairs and same_augmentation)


def read_valid(corpus: CorpusConfig, key: str, encoding: str) -> tuple[list[Pair], list[Annotated]]:
    """From M2, the pairs are the first annotator's."""
    entries = list(read_entries(corpus, key, encoding))
    pairs = [(one.source, one.corrected()[0]) if isinstance(one, Annotated) else one for one in entries]
    if not any(all(pair) for pair in pairs):
        raise UserError(f"{key} has no pair with text on both sides; check its files, or leave it out")
    return pairs, [one for one in entries if isinstance(one, Annotated)]


def describe_valid(valid: list[Pair] | None, gold: list[Annotated]) -> str:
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
    else:
        warn_of_overlap(spools, valid)
    extended_from = tokenizers.digest() if tokenizers and extends else None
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
        "extended_from": extended_from,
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
        raise DamagedFileError(f"{folder} is damaged ({error}); delete it, and it will be made again") from None
    stored, augmented = TokenPairs(source, target), Augmented(pairs, originals, rate) if len(originals) else None
    return PreparedData(
        tokenizers, stored, augmented, valid, manifest["longest_source"], manifest["texts"], sizes, gold
    )
