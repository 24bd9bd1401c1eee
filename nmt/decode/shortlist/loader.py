"""Finding and caching the shortlist that a call names."""

import os
from pathlib import Path

from nmt.decode.loading import Loaded
from nmt.decode.shortlist.selection import TokenSelector
from nmt.errors import UserError
from nmt.formats.shortlist import SHORTLIST
from nmt.log import log

ShortlistName = str | Path | bool | None  # true is the one in the model's folder


class ShortlistLoader:
    def __init__(self, loaded: Loaded) -> None:
        self._tokenizers, self._models = loaded.spec.tokenizers, loaded.stored
        self._is_on_cpu = loaded.device.type == "cpu"
        self._cached: tuple[object, TokenSelector] | None = None  # a server names the same one in every call

    def open(self, name: ShortlistName) -> TokenSelector | None:
        if not (path := self.find(name)):
            return None
        status = path.stat()
        stamp, cached = (status.st_dev, status.st_ino, status.st_mtime_ns), self._cached
        if not cached or cached[0] != stamp:
            cached = self._cached = stamp, TokenSelector(path, self._tokenizers)
            if not self._is_on_cpu:
                log.warning("A shortlist saves time only on a CPU. On a GPU, it is faster to leave it out.")
        return cached[1]

    def find(self, name: ShortlistName) -> Path | None:
        if not isinstance(name, str | os.PathLike | bool | None):
            raise UserError(f"shortlist takes a path or True, not {type(name).__name__}")
        flag = str(name).lower() if isinstance(name, str | bool) else None
        if name is None or flag == "false":
            return None
        path = Path(str(name))
        if flag == "true":
            model = self._models[0].paths[-1]  # a folder, or one of its checkpoints
            path = model if model.is_dir() else model.parents[1]
        if not (path := path / SHORTLIST if path.is_dir() else path).is_file():
            raise UserError(f"there is no shortlist {path}; learn one with nmt-shortlist, from a corpus or from text")
        return path
