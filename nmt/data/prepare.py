"""From text files to a folder of token ids, which is used again while the inputs are unchanged.

Keeping the validation pairs apart from those that are trained on.
"""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from nmt.data.binarize import extend_vocabulary, learn_vocabulary, write_tokens
from nmt.data.config import CorpusConfig, DataConfig
from nmt.data.corpus import SpooledCorpus, check_corpus, checksum_bytes, read_entries, read_pairs
from nmt.data.prepared import (
    FORMAT_VERSION,
    ORIGINALS,
    PreparedData,
    contents,
    copy_from,
    finished_manifest,
    move_in,
    open_folder,
    scratch_in,
    verify,
)
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.io.checksums import file_checksums
from nmt.io.files import catch_write_errors, write_bytes, write_json
from nmt.io.lines import is_rereadable
from nmt.io.m2 import AnnotatedSentence, format_m2
from nmt.io.pairs import Pair
from nmt.log import log

_MOST_HELD_OUT = 1000
_MOST_LOST = 5000  # pairs, with the repeats of held-out sources
_USUAL_OVERLAP = 0.02  # of a validation set; short sentences recur by chance


def hold_out(spools: dict[str, SpooledCorpus]) -> list[Pair]:
    """Draw pairs from the first corpus, and take all pairs with their sources out of training."""
    first, *others = spools.values()
    drawn = first.pairs(first.draw(min(max(first.size // 20, 1), _MOST_HELD_OUT)))
    sources = {_key(source) for source, _ in drawn}
    related = first.find(lambda source, _: _key(source) in sources)
    counts = Counter(_key(source) for source, _ in related.values())
    # Training loses every repeat, so a frequent source stays there.
    rarest, most = sorted(counts, key=counts.__getitem__), min(first.size // 10, _MOST_LOST)
    sources = set(rarest[: max(sum(lost <= most for lost in accumulate(map(counts.__getitem__, rarest))), 1)])
    related = {row: pair for row, pair in related.items() if _key(pair[0]) in sources}
    if len(related) == first.size:
        raise UserError("data.train has one source sentence, too few to hold any out; give data.valid")
    first.training[list(related)] = False
    # Another corpus may be made of the same text: copied, corrupted, back-translated or the other way round.
    texts = {_key(text) for pair in related.values() for text in pair}
    for spool in others:
        spool.training[list(spool.find(lambda source, target: _key(source) in texts or _key(target) in texts))] = False
    valid = [pair for pair in dict.fromkeys(drawn) if _key(pair[0]) in sources]
    repeats = sum(int((~spool.training).sum()) for spool in spools.values()) - len(valid)
    also = f", and {repeats} more that repeat their text are not trained on" if repeats else ""
    log.info(f"No data.valid was given, so {len(valid)} training pairs are held out for validation{also}.")
    return valid


def warn_of_overlap(spools: dict[str, SpooledCorpus], valid: list[Pair]) -> None:
    """The user has chosen both sets, as one does to see a model overfit, so both stay as they are."""
    sources = {_key(source) for source, _ in valid if source}
    found = (spool.find(lambda source, _: _key(source) in sources) for spool in spools.values())
    shared = {_key(source) for pairs in found for source, _ in pairs.values()}
    if len(shared) > _USUAL_OVERLAP * len(sources):
        log.warning(
            f"{len(shared) / len(sources):.0%} of the sources of data.valid are also trained on, so its scores will "
            "be too high. Take them out of one or the other, or leave out data.valid."
        )


def _key(text: str) -> str:
    """What a sentence and its repeats have in common."""
    return unicodedata.normalize("NFC", text.lower())


def check_data(config: DataConfig) -> None:
    for key, corpus in config.corpora().items():
        check_corpus(corpus, key)
    if not any(corpus.weight for corpus in config.corpora().values()):
        raise UserError("data.train.weight is 0, and no other corpus has a weight, so there is nothing to train on")
    if "sample_subwords" in config.valid.active_transforms():
        raise UserError("validation never samples subwords; take sample_subwords out of data.valid.transforms")
    if config.valid.tag and not config.valid.files():
        raise UserError("data.valid.tag needs files in data.valid; leave it out, and held-out pairs get data.train.tag")
    if config.valid != CorpusConfig():
        check_corpus(config.valid, "data.valid")
    for key, corpus in config.extra_valid_sets().items():
        check_corpus(corpus, key)
        if not {"noise", "sample_subwords"}.isdisjoint(corpus.active_transforms()) or corpus.weight != 1:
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
        manifest = finished_manifest(place)
        # Data from before there were checksums may train on repeats of its held-out pairs.
        may_leak = manifest and "file_checksums" not in manifest and not (expected or config.valid.files())
        return manifest if manifest and not may_leak and _fits(manifest, config, tokenizers, extends) else None

    manifest = reusable(folder)
    for other in others if stamps and not manifest else ():
        with suppress(UserError, OSError):  # what is wrong there is for its own run to tell
            if (found := reusable(other)) and found["stamps"] == stamps and "file_checksums" in found:
                manifest = copy_from(other, folder, found)
                break
    if manifest and stamps and manifest["stamps"] == stamps:
        _check_texts(manifest["texts"], expected)
        verify(folder, manifest)
        log.info(f"Using the prepared data in {folder}.")
        return open_folder(folder, manifest)

    valid, gold = read_valid(config.valid, "data.valid", config.encoding) if config.valid.files() else (None, [])
    log.info("Reading the training data.")
    with catch_write_errors(folder), scratch_in(folder) as scratch, ExitStack() as files:
        spools = {
            key: SpooledCorpus(
                read_pairs(corpus, key, config.encoding), files.enter_context(TemporaryFile(dir=scratch))
            )
            for key, corpus in config.corpora().items()
        }
        texts = {key: f"{spool.size} pairs, checksum {spool.digest}" for key, spool in spools.items()}
        texts["data.valid"] = fingerprint_valid(valid, gold)
        _check_texts(texts, expected)
        if manifest and manifest["texts"] == texts:
            verify(folder, manifest)
        else:
            manifest = _build(config, scratch, spools, valid, tokenizers, extends) | {"has_gold": bool(gold)}
            if gold:
                write_bytes(scratch / "valid.m2", "".join(map(format_m2, gold)).encode())
            manifest["file_checksums"] = file_checksums(scratch, contents(scratch))
        move_in(scratch, folder, manifest := manifest | {"texts": texts, "stamps": stamps})
    return open_folder(folder, manifest)


def _stamps(config: DataConfig) -> list[Any] | None:
    """What tells, without reading them, that the files and the way to read them are unchanged. Pipes have none."""
    stamps: list[Any] = [config.encoding, *sorted(config.mix)]
    for corpus in (*config.corpora().values(), config.valid):
        stamps += [corpus.columns and list(corpus.columns), *corpus.active_transforms()]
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


def read_valid(corpus: CorpusConfig, key: str, encoding: str) -> tuple[list[Pair], list[AnnotatedSentence]]:
    """From M2, the pairs are the first annotator's."""
    entries = list(read_entries(corpus, key, encoding))
    pairs = [(one.source, one.corrected()[0]) if isinstance(one, AnnotatedSentence) else one for one in entries]
    if not any(all(pair) for pair in pairs):
        raise UserError(f"{key} has no pair with text on both sides; check its files, or leave it out")
    return pairs, [one for one in entries if isinstance(one, AnnotatedSentence)]


def fingerprint_valid(valid: list[Pair] | None, gold: list[AnnotatedSentence]) -> str:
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
    spools: dict[str, SpooledCorpus],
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
    write_bytes(folder / ORIGINALS, np.array(originals, "<i8").tobytes())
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
