"""Data preparation: from text files to a folder of binarized data, which is reused while the inputs are unchanged."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from nmt.data import prepared
from nmt.data.binarize import binarize
from nmt.data.build_vocabulary import extend_vocabulary, learn_vocabulary
from nmt.data.config import NO_TOKENIZER, CorpusConfig, DataConfig
from nmt.data.corpus import (
    Example,
    SpooledCorpus,
    check_corpus,
    checksum_bytes,
    count_factors,
    read_entries,
    read_pairs,
)
from nmt.data.filters.warning import warn_if_dirty
from nmt.data.tokenizers.factors import Factors
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.io.checksums import file_checksums
from nmt.io.files import catch_write_errors, write_bytes, write_json
from nmt.io.lines import is_rereadable
from nmt.io.m2 import AnnotatedSentence, format_m2
from nmt.log import log
from nmt.options import path_list

_MAX_HELD_OUT = 1000
_MAX_EXCLUDED = 5000  # pairs lost to training, including duplicates of held-out sources
_OVERLAP_WARNING_FRACTION = 0.02  # of a validation set; short sentences recur by chance


def check_data(config: DataConfig) -> None:
    for key, corpus in config.corpora().items():
        check_corpus(corpus, key)
    if not any(corpus.weight for corpus in config.corpora().values()):
        raise UserError("data.train.weight is 0, and no other corpus has a weight, so there is nothing to train on")
    if config.temperature != 1 and not config.mix:
        raise UserError("data.temperature has no effect on one corpus; give each further language as data.mix.NAME")
    if "sample_subwords" in config.valid.active_transforms():
        raise UserError("validation never samples subwords; remove sample_subwords from data.valid.transforms")
    for key, corpus in ({"data.valid": config.valid} | config.extra_valid_sets()).items():
        if "detokenize" in corpus.active_transforms():
            raise UserError(f"a corrector is validated on tokenized text as it is; remove detokenize from {key}")
    for name in ("tag", "source_lang", "target_lang"):
        if getattr(config.valid, name) and not config.valid.is_given:
            raise UserError(
                f"data.valid.{name} needs files in data.valid; remove it, and held-out pairs get data.train.{name}"
            )
    if config.valid.is_given or config.valid != CorpusConfig():
        check_corpus(config.valid, "data.valid")
    for key, corpus in config.extra_valid_sets().items():
        check_corpus(corpus, key)
        if not {"noise", "sample_subwords"}.isdisjoint(corpus.active_transforms()) or corpus.weight != 1:
            raise UserError(f"{key} is scored as it is; give it real pairs, with no noise, sampling or weight")
    if config.target_tokenizer and NO_TOKENIZER in (config.tokenizer, config.target_tokenizer):
        raise UserError("data.tokenizer=none is for both sides; leave out data.target_tokenizer")
    if config.target_tokenizer and not config.tokenizer:
        raise UserError("data.target_tokenizer needs data.tokenizer too, for the source side")
    _check_factors(config)


def _check_factors(config: DataConfig) -> None:
    count = count_factors(config.train)
    for key, corpus in config.given_corpora().items():
        if count_factors(corpus) != count:
            raise UserError(
                f"data.train has {count} source factor(s), and {key} has {count_factors(corpus)}; give "
                f"data.train.factors and {key}.factors the same factors, in the same order"
            )
    if count and config.copy_augmentation:
        raise UserError("text with factors is translated without placeholders; leave out data.copy_augmentation")


def check_segmented(config: DataConfig) -> None:
    """Reject what changes the text of a segmented corpus, which would give tokens that its vocabulary lacks."""
    for key, corpus in (config.corpora() | {"data.valid": config.valid}).items():
        if used := {"detokenize", "noise", "sample_subwords"}.intersection(corpus.active_transforms()):
            raise UserError(f"{key} uses {min(used)}, which segmented text cannot have; remove it, or give raw text")
    if config.copy_augmentation:
        raise UserError("segmented text is translated without placeholders; leave out data.copy_augmentation")


def prepare(
    config: DataConfig,
    folder: Path,
    tokenizers: Tokenizers | None = None,
    expected: dict[str, str] | None = None,
    extend: bool = False,
    other_folders: Sequence[Path] = (),
) -> prepared.PreparedData:
    """Binarize the corpora into `folder` unless it is up to date, and open it.

    Tokenizers are trained unless given. With `extend`, given ones gain the tokens that they lack.
    Text whose fingerprints differ from `expected` is rejected before anything is written.
    If one of `other_folders` holds the same data, it is copied from there.
    """
    folder.mkdir(exist_ok=True)
    stamps = _file_stamps(config)

    def reusable(path: Path) -> dict[str, Any] | None:
        if not (manifest := prepared.finished_manifest(path)):
            return None
        # Releases without checksums left duplicates of held-out pairs in the training data.
        may_leak = not (manifest["file_checksums"] or expected or config.valid.is_given)
        return manifest if not may_leak and _is_compatible(manifest, config, tokenizers, extend) else None

    manifest = reusable(folder)
    for other in other_folders if stamps and not manifest else ():
        with suppress(UserError, OSError):  # that folder's own run reports its problems
            if (candidate := reusable(other)) and candidate["stamps"] == stamps and candidate["file_checksums"]:
                manifest = prepared.copy_from(other, folder, candidate)
                break
    if manifest and stamps and manifest["stamps"] == stamps:
        _check_fingerprints(manifest["texts"], expected)
        prepared.verify(folder, manifest)
        log.info(f"Using the prepared data in {folder}.")
        return prepared.open_folder(folder, manifest)

    valid, gold = read_valid(config.valid, "data.valid", config.encoding) if config.valid.is_given else (None, [])
    log.info("Reading the training data.")
    with catch_write_errors(folder), prepared.scratch_folder(folder) as scratch, ExitStack() as files:
        spools = {}
        for key, corpus in config.corpora().items():
            file = files.enter_context(TemporaryFile(dir=scratch))
            spools[key] = SpooledCorpus(read_pairs(corpus, key, config.encoding), file)
        fingerprints = {key: f"{spool.size} pairs, checksum {spool.digest}" for key, spool in spools.items()}
        fingerprints["data.valid"] = fingerprint_valid(valid, gold)
        _check_fingerprints(fingerprints, expected)
        if manifest and manifest["texts"] == fingerprints:
            prepared.verify(folder, manifest)
        else:
            manifest = _build(config, scratch, spools, valid, tokenizers, extend) | {"has_gold": bool(gold)}
            if gold:
                write_bytes(scratch / "valid.m2", "".join(map(format_m2, gold)).encode())
            manifest["file_checksums"] = file_checksums(scratch, prepared.existing_files(scratch))
        prepared.commit_files(scratch, folder, manifest := manifest | {"texts": fingerprints, "stamps": stamps})
    return prepared.open_folder(folder, manifest)


def read_valid(corpus: CorpusConfig, key: str, encoding: str) -> tuple[list[Example], list[AnnotatedSentence]]:
    """Read a validation set, and its gold edits if it is M2. The targets are then the first annotator's."""
    entries = list(read_entries(corpus, key, encoding))
    pairs = [(one if isinstance(one, tuple) else (one.source, one.corrected()[0])) + labels for one, labels in entries]
    if not any(all(pair) for pair in pairs):
        raise UserError(f"{key} has no pair with text on both sides; check its text, or leave it out")
    return pairs, [entry for entry, _ in entries if isinstance(entry, AnnotatedSentence)]


def fingerprint_valid(valid: list[Example] | None, gold: list[AnnotatedSentence]) -> str:
    if valid is None:
        return "held out"
    pairs = [pair for pair in valid if any(pair)]
    content = checksum_bytes(pairs) + "".join(map(format_m2, gold)).encode()
    return f"{len(pairs)} pairs, checksum {hashlib.sha256(content).hexdigest()[:16]}"


def _build(
    config: DataConfig,
    folder: Path,
    spools: dict[str, SpooledCorpus],
    valid: list[Example] | None,
    tokenizers: Tokenizers | None,
    extend: bool,
) -> dict[str, Any]:
    for key, spool in spools.items():
        if not spool.size:
            raise UserError(f"{key} has no pair with text on both sides ({spool.empty} are empty); check its text")
        if spool.empty:
            log.info(f"Skipped {spool.empty} training pairs with an empty side, in {key}.")
        warn_if_dirty(spool, config.corpora()[key], key, config.encoding)
    if valid is None:
        valid = _hold_out(spools)
    else:
        _warn_about_overlap(spools, valid)
    extended_from = tokenizers.digest() if tokenizers and extend else None
    trained_with = None if tokenizers else _vocabulary_options(config)
    known_factors = tokenizers.factors if tokenizers else Factors()
    if tokenizers and extend:
        tokenizers = extend_vocabulary(tokenizers, spools, config)
    tokenizers = tokenizers or learn_vocabulary(spools, config)
    if count := count_factors(config.train):
        rows = {key: (one[2:] for one in spool.examples(spool.train_mask)) for key, spool in spools.items()}
        tokenizers = replace(tokenizers, factors=known_factors.extended(rows, count))
    write_json(folder / "valid.json", valid)
    sizes, longest_source, originals = binarize(spools, tokenizers, config, folder)
    write_bytes(folder / prepared.ORIGINALS, np.array(originals, "<i8").tobytes())
    return {
        "format_version": prepared.FACTORED_VERSION if count else prepared.FORMAT_VERSION,
        "sizes": sizes,
        "longest_source": longest_source,
        **_pair_options(config, tokenizers),
        "tokenizer": tokenizers.save(folder),
        "tokenizer_digest": tokenizers.digest(),
        "trained_with": trained_with,
        "extended_from": extended_from,
    }


def _file_stamps(config: DataConfig) -> list[Any] | None:
    """File metadata and reading options, which detect a change without reading. None for a pipe or a list."""
    stamps: list[Any] = [config.encoding, *sorted(config.mix)]
    for corpus in (*config.corpora().values(), config.valid):
        if corpus.pairs is not None:
            return None
        stamps += [corpus.columns and list(corpus.columns), *corpus.active_transforms()]
        for path in (*corpus.files(), *path_list(corpus.factors)):
            if not is_rereadable(path):
                return None
            status = Path(path).stat()
            stamps.append([str(Path(path).resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return stamps


def _vocabulary_options(config: DataConfig) -> dict[str, Any]:
    weights = [corpus.weight for corpus in config.corpora().values()]
    is_even = config.temperature == 1 and len({*weights}) == 1
    mix = {} if is_even else {"weights": weights, "temperature": config.temperature}
    segmented = {"tokenizer": NO_TOKENIZER} if config.tokenizer == NO_TOKENIZER else {}
    return {"vocab_size": config.vocab_size, "joint_vocab": config.joint_vocab} | mix | segmented


def _pair_options(config: DataConfig, tokenizers: Tokenizers | None) -> dict[str, Any]:
    has_languages = tokenizers and tokenizers.target.vocabulary.languages
    return {
        "max_length": config.max_length,
        "tags": config.tags(),
        "languages": {key: list(corpus.languages.pair) for key, corpus in config.corpora().items() if has_languages},
        "copy_augmentation": config.copy_augmentation or 0,
    }


def _is_compatible(manifest: dict[str, Any], config: DataConfig, tokenizers: Tokenizers | None, extend: bool) -> bool:
    """Whether these options would give the stored token ids for the same text."""
    field = "extended_from" if extend else "tokenizer_digest"
    vocabulary = {field: tokenizers.digest()} if tokenizers else {"trained_with": _vocabulary_options(config)}
    return all(manifest[name] == value for name, value in (vocabulary | _pair_options(config, tokenizers)).items())


def _check_fingerprints(fingerprints: dict[str, str], expected: dict[str, str] | None) -> None:
    if not expected:
        return
    for key in fingerprints | expected:
        before, now = expected.get(key, "not given"), fingerprints.get(key, "not given")
        if before != now:
            raise UserError(
                f"the run in this out folder has other data: {key} was {before}, and is now {now}; "
                "choose another out, with init= to start from this model"
            )


def _hold_out(spools: dict[str, SpooledCorpus]) -> list[Example]:
    """Sample validation pairs from the first corpus, and exclude all pairs with the same sources from training."""
    first, *others = spools.values()
    sample = list(first.examples(first.random_mask(min(max(first.size // 20, 1), _MAX_HELD_OUT))))
    sources = set(map(_source_key, sample))
    related = first.find(lambda example: _source_key(example) in sources)
    counts = Counter(map(_source_key, related.values()))
    # Training would lose every duplicate, so frequent sources are not held out.
    rarest, limit = sorted(counts, key=counts.__getitem__), min(first.size // 10, _MAX_EXCLUDED)
    sources = set(rarest[: max(sum(total <= limit for total in accumulate(map(counts.__getitem__, rarest))), 1)])
    related = {row: pair for row, pair in related.items() if _source_key(pair) in sources}
    if len(related) == first.size:
        raise UserError("data.train has one source sentence, too few to hold any out; give data.valid")
    first.train_mask[list(related)] = False
    # Another corpus may derive from the same text: copied, noised, back-translated or reversed.
    texts = {_normalize(text) for pair in related.values() for text in pair[:2]}
    for spool in others:
        duplicates = spool.find(lambda one: _normalize(one[0]) in texts or _normalize(one[1]) in texts)
        spool.train_mask[list(duplicates)] = False
    valid = [pair for pair in dict.fromkeys(sample) if _source_key(pair) in sources]
    repeats = sum(int((~spool.train_mask).sum()) for spool in spools.values()) - len(valid)
    note = f", and {repeats} more that repeat their text are not trained on" if repeats else ""
    log.info(f"No data.valid was given, so {len(valid)} training pairs are held out for validation{note}.")
    return valid


def _warn_about_overlap(spools: dict[str, SpooledCorpus], valid: list[Example]) -> None:
    """Only warn: the user chose both sets, perhaps to overfit on purpose."""
    sources = {_source_key(example) for example in valid if example[0]}
    matches = (spool.find(lambda example: _source_key(example) in sources) for spool in spools.values())
    shared = {_source_key(example) for examples in matches for example in examples.values()}
    if len(shared) > _OVERLAP_WARNING_FRACTION * len(sources):
        log.warning(
            f"{len(shared) / len(sources):.0%} of the sources of data.valid are also trained on, so its scores will "
            "be too high. Remove them from either set, or leave out data.valid."
        )


def _source_key(example: Example) -> str:
    """The same words with other labels are another source."""
    return "\n".join([_normalize(example[0]), *example[2:]])


def _normalize(text: str) -> str:
    """The form in which duplicates are detected."""
    return unicodedata.normalize("NFC", text.lower())
