"""Folders of prepared tokens or shards. The manifest marks one as unfinished until all its files are on disk."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nmt.errors import DamagedFileError, UserError
from nmt.io import checksums
from nmt.io.files import LOCK, catch_write_errors, parse_versioned, remove_partial_files
from nmt.io.migrations import migrate_embed_manifest

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
STORED_FILES = (MANIFEST, "words.txt", "tokens.bin", "cells.bin", "starts.bin", "totals.bin")
_HINT = "copy {0} again, or delete it and prepare it again"


def read_manifest(folder: Path, kind: str) -> dict[str, Any] | None:
    """Return None unless the folder is finished."""
    if not (path := folder / MANIFEST).is_file():
        return None
    manifest = parse_versioned(path.read_bytes(), path, FORMAT_VERSION)
    manifest = migrate_embed_manifest(manifest) or checksums.read_manifest(path, FORMAT_VERSION, _HINT.format(folder))
    if manifest.get("kind") != kind:
        raise UserError(f"{folder} holds something other than nmt-embed's {kind}; choose another folder")
    if manifest.get("finished") is not True:
        return None
    with explain_damage(folder):
        for name, size in manifest["sizes"].items():
            if (actual := (folder / name).stat().st_size) != size:
                raise ValueError(f"{name} has {actual} bytes of {size}")
    return manifest


def verify(folder: Path, manifest: dict[str, Any]) -> None:
    """Check the checksums. This reads every file, so one rank does it, once."""
    with explain_damage(folder):
        checksums.verify_files(folder, manifest["checksums"], _HINT.format(folder))


@contextmanager
def explain_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{folder} is damaged: {error}; {_HINT.format('it')}") from None


class PreparedWriter:
    def __init__(self, folder: Path, kind: str) -> None:
        self.scratch, self._folder = folder / "scratch", folder
        self._sizes: dict[str, int] = {}
        self._header, self._digest = {"format_version": FORMAT_VERSION, "kind": kind}, hashlib.sha256()

    @contextmanager
    def writing(self) -> Iterator["PreparedWriter"]:
        """If the block fails, delete what it wrote, which may be what filled the disk."""
        with catch_write_errors(self._folder):
            self._folder.mkdir(exist_ok=True)
            remove_partial_files(self._folder, MANIFEST)
            names = {path.name for path in self._folder.iterdir() if path.suffix != ".work"} - {LOCK}
            if names and MANIFEST not in names:
                raise UserError(f"{self._folder} already holds {min(names)}; choose a new or empty folder")
            checksums.write_manifest(self._folder / MANIFEST, self._header | {"finished": False})
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()
            try:
                yield self
            except BaseException:
                for name in self._sizes:
                    (self._folder / name).unlink(missing_ok=True)
                raise
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)

    def write(self, name: str, parts: Iterable[bytes | memoryview]) -> None:
        self._sizes[name] = 0
        with (self._folder / name).open("wb") as file:
            for part in parts:
                self._sizes[name] += file.write(part)
                self._digest.update(part)
            file.flush()
            os.fsync(file.fileno())

    def finish(self, **details: Any) -> None:
        fields = {"finished": True, "sizes": self._sizes, "digest": self._digest.hexdigest()[:16]}
        fields["checksums"] = checksums.file_checksums(self._folder, self._sizes)
        checksums.write_manifest(self._folder / MANIFEST, self._header | fields | details)
