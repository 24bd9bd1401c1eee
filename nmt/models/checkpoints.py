"""Checkpoints. Each is one safetensors file, with all that is not a tensor as JSON in its header."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from nmt.errors import UserError
from nmt.files import parse_versioned
from nmt.models.weights import write_tensors

FORMAT_VERSION = 3  # 1 has no moving average, and 2 no frozen rows


class Stateful(Protocol):
    """Whatever a resumed run must find as it was. A state is nested dicts of tensors and JSON values."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> list[Path]:
        """Oldest first."""
        names = (re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in self.folder.glob("step-*"))
        return [self.folder / name[0] for name in sorted(filter(None, names), key=lambda name: int(name[1]))]

    def latest(self) -> str | None:
        return paths[-1].name if (paths := self.paths()) else None

    def save(self, step: int, states: dict[str, Any], identity: dict[str, Any], keep: int) -> None:
        tensors: dict[str, torch.Tensor] = {}
        state = _take_tensors(states, "", tensors)
        header = json.dumps({"format_version": FORMAT_VERSION, "identity": identity, "state": state})
        self.folder.mkdir(exist_ok=True)
        write_tensors(self.folder / f"step-{step}.safetensors", tensors, {"nmt": header})
        for old in self.paths()[:-keep]:
            old.unlink()

    def identity(self) -> dict[str, Any] | None:
        """What the latest checkpoint says of its run, if there is one."""
        paths = self.paths()
        return _read_header(paths[-1])["identity"] if paths else None

    def state(self) -> dict[str, Any]:
        """The latest one's states, without their tensors."""
        return dict(_read_header(self.paths()[-1])["state"])

    def restore(self, parts: Mapping[str, Stateful]) -> None:
        path, state = self.paths()[-1], self.state()
        for place, tensor in load_file(path).items():
            *parents, name = place.split("/")
            node = state
            for parent in parents:
                node = node[parent]
            node[name] = tensor.clone()  # not a view of the file, which will be pruned
        try:
            for name, part in parts.items():
                part.load_state_dict(state.get(name, {}))  # a part may be newer than the checkpoint
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(
                f"{path} does not fit the model: {cause}; if its code changed, choose another out"
            ) from None


def _take_tensors(state: dict[str, Any], prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Move the tensors of `state` into `tensors`, under their paths, and return the rest."""
    rest = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            tensors[prefix + name] = value
        else:
            rest[name] = _take_tensors(value, f"{prefix}{name}/", tensors) if isinstance(value, dict) else value
    return rest


def _read_header(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            return parse_versioned((file.metadata() or {}).get("nmt", ""), path, FORMAT_VERSION)
    except SafetensorError:
        raise UserError(f"{path} is damaged; delete it to resume from the checkpoint before it") from None
