"""OUTPUT.work, which holds a run's prepared data and checkpoint until the vectors are written."""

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
    """Each rank saves its own tensors. The checkpoint file is written last, and so marks them as complete."""

    def __init__(self, output: str, method: str) -> None:
        self.path = Path(f"{output}.work")
        self.prepared, self.checkpoints = self.path / method, CheckpointManager(self.path / "checkpoints")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._reject_foreign_files()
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
        def write_part() -> None:
            self.checkpoints.folder.mkdir(exist_ok=True)
            write_tensors(self._part_path(step, ranks.rank), tensors)

        def commit() -> None:
            self.checkpoints.save(step, {"run": state | {"step": step, "parts": ranks.world_size}}, identity, keep=1)
            current = {self._part_path(step, rank) for rank in range(ranks.world_size)}
            for old in set(self.checkpoints.folder.glob("tensors-*")) - current:
                old.unlink()

        ranks.run_and_gather(write_part)
        ranks.run_on_main(commit)

    def latest(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the saved state, and all ranks' tensors, which are memory-mapped."""
        state, tensors = self.checkpoints.state()["run"], dict[str, Tensor]()
        hint = f"delete {self.checkpoints.folder} to start over"
        for rank in range(state["parts"]):
            tensors |= load_tensors(self._part_path(state["step"], rank), hint)[0]
        return state, tensors

    def _reject_foreign_files(self) -> None:
        """`clear` would delete them."""
        foreign = [path for path in self.checkpoints.folder.glob("*") if not _CHECKPOINT.fullmatch(path.name)]
        for folder in (self.path / method for method in METHODS):
            foreign += [] if (folder / MANIFEST).exists() else folder.glob("[!.]*")
        if foreign:
            raise UserError(f"nmt-embed works in {self.path}, which holds {foreign[0]}; choose another output")

    def _part_path(self, step: int, rank: int) -> Path:
        return self.checkpoints.folder / f"tensors-{step}-{rank}.safetensors"


def changed_run_error(folder: Path, changes: str) -> UserError:
    return UserError(f"{folder} holds an unfinished run: {changes}; undo that, or delete it to start over")
