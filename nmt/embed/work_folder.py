"""The folder beside the output, in which a run keeps what it resumes from. It goes once the vectors are written."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from nmt.embed.config import METHODS
from nmt.embed.prepared import MANIFEST
from nmt.errors import UserError
from nmt.formats.checkpoints import CheckpointManager
from nmt.io.files import LOCK, lock_folder, remove_partial_files
from nmt.io.tensors import load_tensors, write_tensors
from nmt.parallel.ranks import Ranks

_CHECKPOINT = re.compile(r"(step|tensors)-[\d-]+\.safetensors|\..*")


class WorkFolder:
    """Each rank saves its own tensors. The checkpoint proper follows them, and so says that they are all there."""

    def __init__(self, output: str, method: str) -> None:
        self.path = Path(f"{output}.work")
        self.prepared, self.checkpoints = self.path / method, CheckpointManager(self.path / "checkpoints")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self._refuse_others_files()
        with lock_folder(self.path, "nmt-embed", "output"):
            remove_partial_files(self.checkpoints.folder, "*")
            try:
                yield
            finally:
                if [path.name for path in self.prepared.glob("*")] == [MANIFEST]:  # nothing was finished
                    shutil.rmtree(self.prepared)
                if [path.name for path in self.path.iterdir()] == [LOCK]:
                    with suppress(OSError):
                        (self.path / LOCK).unlink()
                        self.path.rmdir()

    def clear(self) -> None:
        for path in self.checkpoints.paths():  # first, so that a kill leaves no checkpoint without its tensors
            path.unlink()
        for folder in (self.checkpoints.folder, *(self.path / method for method in METHODS)):
            shutil.rmtree(folder, ignore_errors=True)

    def save(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any], identity: Any, ranks: Ranks) -> None:
        def write_own() -> None:
            self.checkpoints.folder.mkdir(exist_ok=True)
            write_tensors(self._part(step, ranks.rank), tensors)

        def commit() -> None:
            self.checkpoints.save(step, {"run": state | {"step": step, "parts": ranks.world_size}}, identity, keep=1)
            current = {self._part(step, index) for index in range(ranks.world_size)}
            for old in set(self.checkpoints.folder.glob("tensors-*")) - current:
                old.unlink()

        ranks.run_and_gather(write_own)
        ranks.run_on_main(commit)

    def latest(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The saved state, and all ranks' tensors, which are mapped from disk."""
        state, tensors = self.checkpoints.state()["run"], dict[str, Tensor]()
        for index in range(state["parts"]):
            tensors |= load_tensors(
                self._part(state["step"], index), f"delete {self.checkpoints.folder} to start over"
            )[0]
        return state, tensors

    def _refuse_others_files(self) -> None:
        """`clear` would delete them."""
        others = [path for path in self.checkpoints.folder.glob("*") if not _CHECKPOINT.fullmatch(path.name)]
        for folder in (self.path / method for method in METHODS):
            others += [] if (folder / MANIFEST).exists() else folder.glob("[!.]*")
        if others:
            raise UserError(f"nmt-embed works in {self.path}, which holds {others[0]}; choose another output")

    def _part(self, step: int, rank: int) -> Path:
        return self.checkpoints.folder / f"tensors-{step}-{rank}.safetensors"


def another_run(folder: Path, changes: str) -> UserError:
    return UserError(f"{folder} holds an unfinished run: {changes}; undo that, or delete it to start over")
