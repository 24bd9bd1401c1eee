"""Training checkpoints. Each is one safetensors file, with everything but the tensors as JSON in its header."""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from nmt.errors import UserError, shorten
from nmt.io.files import catch_write_errors, parse_versioned
from nmt.io.tensors import load_tensors, write_tensors

FORMAT_VERSION = 3  # version 2 added the EMA, and 3 frozen embedding rows
_FILE_NAME = re.compile(r"step-(\d+)\.safetensors")


class Stateful(Protocol):
    """An object that a resumed run restores. Its state is nested dicts of tensors and JSON values."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Checkpoint(NamedTuple):
    identity: dict[str, Any]  # the run's options and data, which a resumed run must match
    state: dict[str, Any]  # by part; the tensors are memory-mapped

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The weights that validation scores: their EMA, if the run keeps one."""
        return dict(self.state["updater"]["weights"] | self.state["average"].get("means", {}))


def is_checkpoint(path: Path) -> bool:
    return bool(_FILE_NAME.fullmatch(path.name))


class CheckpointManager:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> list[Path]:
        """Oldest first."""
        names = (_FILE_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return [self.folder / name[0] for name in sorted(filter(None, names), key=lambda name: int(name[1]))]

    def latest(self) -> str | None:
        return paths[-1].name if (paths := self.paths()) else None

    def save(
        self, step: int, states: dict[str, Any], identity: dict[str, Any], keep: int, best_step: int | None = None
    ) -> None:
        """Save, then delete all checkpoints but the latest `keep` and that of `best_step`."""
        tensors: dict[str, torch.Tensor] = {}
        state = _extract_tensors(states, "", tensors)
        header = {"format_version": FORMAT_VERSION, "identity": identity, "state": state}
        with catch_write_errors(self.folder):
            self.folder.mkdir(exist_ok=True)
        write_tensors(self.folder / _file_name(step), tensors, header)
        for old in self.paths()[:-keep]:
            if old.name != _file_name(best_step):
                old.unlink()

    def read(self, path: Path | None = None) -> Checkpoint:
        """Read a checkpoint, by default the latest."""
        paths = self.paths()
        path = path or paths[-1]
        hint = "delete it to resume from the checkpoint before it" if paths[1:] else "there is no other, so delete it"
        tensors, header = load_tensors(path, hint)
        header = parse_versioned(json.dumps(header), path, FORMAT_VERSION)
        for key, tensor in tensors.items():
            *parents, name = key.split("/")
            reduce(getitem, parents, header["state"])[name] = tensor
        return Checkpoint(header["identity"], header["state"])

    def identity(self) -> dict[str, Any] | None:
        """The latest checkpoint's identity, if there is one."""
        return self.read().identity if self.paths() else None

    def state(self) -> dict[str, Any]:
        return self.read().state

    def restore(self, parts: Mapping[str, Stateful]) -> None:
        path, state = self.paths()[-1], deepcopy(self.state())  # the mapped file will be deleted later
        try:
            for name, part in parts.items():
                part.load_state_dict(state[name])
        except RuntimeError as error:
            message = f"{path} does not fit the model: {shorten(error)}; if its code changed, choose another out"
            raise UserError(message) from None


def _extract_tensors(state: dict[str, Any], prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Move the tensors of `state` into `tensors`, keyed by their paths, and return the rest."""
    rest = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            tensors[prefix + name] = value
        else:
            rest[name] = _extract_tensors(value, f"{prefix}{name}/", tensors) if isinstance(value, dict) else value
    return rest


def _file_name(step: int | None) -> str:
    return f"step-{step}.safetensors"
