"""The folder of prepared (binarized) data: its files, and how to open, verify and replace them."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from nmt.data.batch import TokenPairs
from nmt.data.copy_augmentation import AugmentedPairs
from nmt.data.corpus import Example
from nmt.data.store import Sentences
from nmt.data.tokenizers.tokenizer import VOCABULARY_FILES, Tokenizers
from nmt.errors import DamagedFileError, UserError
from nmt.io.checksums import read_manifest, verify_files, write_manifest
from nmt.io.m2 import AnnotatedSentence, read_m2
from nmt.io.migrations import migrate_prepared_manifest

FORMAT_VERSION = 4  # nmt/io/migrations.py upgrades the older ones
FACTORED_VERSION = 5  # only for data with source factors, which older releases would misread
MANIFEST, ORIGINALS, _SCRATCH = "manifest.json", "augmented.rows", ".nmt-scratch-"
_TOKEN_FILES = [f"{side}.{suffix}" for side in ("source", "target") for suffix in ("tokens", "offsets")]
DATA_FILES = (*_TOKEN_FILES, ORIGINALS, "valid.json", "valid.m2", *VOCABULARY_FILES)
_UNFINISHED = {"format_version": FORMAT_VERSION, "is_unfinished": True}  # only claims the folder


@dataclass(frozen=True)
class PreparedData:
    tokenizers: Tokenizers
    pairs: TokenPairs  # the corpora, and then the augmented pairs
    augmented: AugmentedPairs | None
    valid: list[Example]  # stored without noise or tag
    longest_source: int  # in tokens, without EOS
    fingerprints: dict[str, str]  # identify the text of each corpus, whatever its path
    sizes: dict[str, int]  # the number of training pairs in each corpus, in stored order
    gold: list[AnnotatedSentence] | None  # the annotators' edits of `valid`, if it came from M2

    @property
    def source(self) -> Sentences:
        """The sources, without the augmented pairs."""
        return self.pairs.source.first(sum(self.sizes.values()))

    @property
    def target(self) -> Sentences:
        return self.pairs.target.first(sum(self.sizes.values()))

    def sample_rows(self, key: str, count: int) -> np.ndarray:
        """At most `count` evenly spaced rows of a corpus."""
        rows = self.corpus_rows()[key]
        return np.linspace(rows.start, rows.stop - 1, min(len(rows), count), dtype=int)

    def corpus_rows(self) -> dict[str, range]:
        ends = accumulate(self.sizes.values())
        return {key: range(end - size, end) for (key, size), end in zip(self.sizes.items(), ends, strict=True)}


def open_prepared(folder: Path) -> PreparedData | None:
    """Open the data in `folder`, or return None if `prepare` has not finished there."""
    return open_folder(folder, manifest) if (manifest := finished_manifest(folder)) else None


def finished_manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / MANIFEST
    manifest = read_manifest(path, FACTORED_VERSION, _hint(folder)) if path.exists() else _UNFINISHED
    return None if manifest.get("is_unfinished") else migrate_prepared_manifest(manifest)


def verify(folder: Path, manifest: dict[str, Any]) -> None:
    verify_files(folder, manifest["file_checksums"], _hint(folder))


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    for stale in folder.glob(f"{_SCRATCH}*"):  # left by a killed process
        shutil.rmtree(stale, ignore_errors=True)
    with TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
        yield Path(scratch)


def existing_files(folder: Path) -> list[str]:
    return [name for name in DATA_FILES if (folder / name).exists()]


def copy_from(other: Path, folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    with scratch_folder(folder) as scratch:
        for name in manifest["file_checksums"]:
            shutil.copyfile(other / name, scratch / name)
        verify(scratch, manifest)
        commit_files(scratch, folder, manifest)
    return manifest


def commit_files(scratch: Path, folder: Path, manifest: dict[str, Any]) -> None:
    """Move the files into `folder`. If another run has recreated that, `scratch` is gone and nothing is written."""
    write_manifest(scratch / MANIFEST, manifest)
    if names := existing_files(scratch):
        write_manifest(folder / MANIFEST, _UNFINISHED)
    for name in (*names, MANIFEST):  # the manifest goes last, as it marks the data as complete
        (scratch / name).replace(folder / name)


def open_folder(folder: Path, manifest: dict[str, Any]) -> PreparedData:
    try:
        tokenizers = Tokenizers.load(folder, manifest["tokenizer"])
        source = Sentences.open(folder / "source", tokenizers.source_vocabulary)
        target = Sentences.open(folder / "target", tokenizers.target.vocabulary)
        valid = [tuple(pair) for pair in json.loads((folder / "valid.json").read_bytes())]
        gold = list(read_m2(str(folder / "valid.m2"))) if manifest["has_gold"] else None
        sizes, rate = manifest["sizes"] or {"data.train": len(source)}, manifest["copy_augmentation"]
        originals = np.fromfile(folder / ORIGINALS, "<i8") if rate else np.zeros(0)
        if (count := sum(sizes.values())) + len(originals) != len(source):
            raise ValueError(f"it should hold {count + len(originals)} pairs, not {len(source)}")
    except (OSError, ValueError, UserError) as error:
        raise DamagedFileError(f"{folder} is damaged ({error}); delete it, and it will be made again") from None
    pairs, augmented = TokenPairs(source, target), AugmentedPairs(count, originals, rate) if len(originals) else None
    return PreparedData(tokenizers, pairs, augmented, valid, manifest["longest_source"], manifest["texts"], sizes, gold)


def _hint(folder: Path) -> str:
    return f"delete the folder {folder}, and it will be made again"
