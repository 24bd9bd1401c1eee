"""A folder of prepared data: what it holds, opening and checking it, and putting files into it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from nmt.data.batch import TokenPairs
from nmt.data.copy_augmentation import AugmentedPairs
from nmt.data.store import Sentences
from nmt.data.tokenizers.tokenizer import TOKENIZER_FILES, Tokenizers
from nmt.errors import DamagedFileError, UserError
from nmt.io.checksums import read_manifest, verify_files, write_manifest
from nmt.io.m2 import AnnotatedSentence, read_m2
from nmt.io.pairs import Pair

# 1 had one corpus and no M2, so its manifest lacks "sizes" and "has_gold". 2 has no "tags".
# 3 has no augmented pairs after the corpora, and no checksums.
FORMAT_VERSION = 4
MANIFEST, ORIGINALS, _SCRATCH = "manifest.json", "augmented.rows", ".nmt-scratch-"
_TOKEN_FILES = [f"{side}.{kind}" for side in ("source", "target") for kind in ("tokens", "offsets")]
DATA_FILES = (*_TOKEN_FILES, ORIGINALS, "valid.json", "valid.m2", *chain.from_iterable(TOKENIZER_FILES.values()))
_UNFINISHED = {"format_version": FORMAT_VERSION, "is_unfinished": True}  # a manifest that only claims the folder


@dataclass(frozen=True)
class PreparedData:
    tokenizers: Tokenizers
    pairs: TokenPairs  # the corpora, and then the augmented pairs
    augmented: AugmentedPairs | None
    valid: list[Pair]  # stored without noise or tag
    longest_source: int  # in tokens, without EOS
    fingerprints: dict[str, str]  # what identifies the text of each corpus, wherever its files lie
    sizes: dict[str, int]  # the pairs of each corpus to train on, in the order in which they are stored
    gold: list[AnnotatedSentence] | None  # the annotators' edits of `valid`, if it came from M2

    @property
    def source(self) -> Sentences:
        """That of the corpora alone."""
        return self.pairs.source.first(sum(self.sizes.values()))

    @property
    def target(self) -> Sentences:
        return self.pairs.target.first(sum(self.sizes.values()))

    def corpus_rows(self) -> dict[str, range]:
        ends = accumulate(self.sizes.values())
        return {key: range(end - size, end) for (key, size), end in zip(self.sizes.items(), ends, strict=True)}


def open_prepared(folder: Path) -> PreparedData | None:
    """What `prepare` has left in `folder`, if it has finished there."""
    return open_folder(folder, manifest) if (manifest := finished_manifest(folder)) else None


def _cure(folder: Path) -> str:
    return f"delete the folder {folder}, and it will be made again"


def finished_manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / MANIFEST
    manifest = read_manifest(path, FORMAT_VERSION, _cure(folder)) if path.exists() else _UNFINISHED
    return None if manifest.get("is_unfinished") else manifest


def verify(folder: Path, manifest: dict[str, Any]) -> None:
    verify_files(folder, manifest.get("file_checksums", {}), _cure(folder))


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    for stale in folder.glob(f"{_SCRATCH}*"):  # of a process that was killed
        shutil.rmtree(stale, ignore_errors=True)
    with TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
        yield Path(scratch)


def contents(folder: Path) -> list[str]:
    return [name for name in DATA_FILES if (folder / name).exists()]


def copy_from(other: Path, folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    with scratch_in(folder) as scratch:
        for name in manifest["file_checksums"]:
            shutil.copyfile(other / name, scratch / name)
        verify(scratch, manifest)
        move_in(scratch, folder, manifest)
    return manifest


def move_in(scratch: Path, folder: Path, manifest: dict[str, Any]) -> None:
    """If `folder` was deleted meanwhile, and made anew by another run, `scratch` has gone, and nothing is written."""
    write_manifest(scratch / MANIFEST, manifest)
    if names := contents(scratch):
        write_manifest(folder / MANIFEST, _UNFINISHED)
    for name in (*names, MANIFEST):  # the manifest last, so that unfinished work is never taken for finished
        (scratch / name).replace(folder / name)


def open_folder(folder: Path, manifest: dict[str, Any]) -> PreparedData:
    try:
        tokenizers = Tokenizers.load(folder, manifest["tokenizer"])
        source = Sentences.open(folder / "source", tokenizers.source.vocabulary)
        target = Sentences.open(folder / "target", tokenizers.target.vocabulary)
        valid = [tuple(pair) for pair in json.loads((folder / "valid.json").read_bytes())]
        gold = list(read_m2(str(folder / "valid.m2"))) if manifest.get("has_gold") else None
        sizes, rate = manifest.get("sizes", {"data.train": len(source)}), manifest.get("copy_augmentation", 0)
        originals = np.fromfile(folder / ORIGINALS, "<i8") if rate else np.zeros(0)
        if (count := sum(sizes.values())) + len(originals) != len(source):
            raise ValueError(f"it should hold {count + len(originals)} pairs, not {len(source)}")
    except (OSError, ValueError, UserError) as error:
        raise DamagedFileError(f"{folder} is damaged ({error}); delete it, and it will be made again") from None
    pairs, augmented = TokenPairs(source, target), AugmentedPairs(count, originals, rate) if len(originals) else None
    return PreparedData(tokenizers, pairs, augmented, valid, manifest["longest_source"], manifest["texts"], sizes, gold)
