"""A checkpoint's tensors under their own names, mapped from disk where the format allows."""

import zipfile
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from nmt.errors import UserError
from nmt.models.pretrained.layout import weight_files


class StoredTensors:
    """Names lose the "model." that only some checkpoints put before them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, Tensor] = {}
        self._origins: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            for stored_name, tensor in _read(path).items():
                name = stored_name.removeprefix("model.")
                self.tensors[name], self._origins[name] = tensor, (path, stored_name)

    def borrow(self, name: str) -> Tensor:
        """For a tensor that is read once. It gets a mapping of its own, whose pages leave memory when it does."""
        path, stored_name = self._origins[name]
        if path.suffix != ".safetensors":
            return self.tensors[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(stored_name)
            return tensor

    def differ(self, one: str, other: str) -> bool:
        first, second = self.tensors[one], self.tensors[other]
        if first.data_ptr() == second.data_ptr():
            return False
        return not (first[:1].equal(second[:1]) and self.borrow(one).equal(self.borrow(other)))


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except UnpicklingError:
        raise UserError(f"cannot load {path}: it is damaged, or holds code, which nmt never runs") from None
    except Exception as error:  # a damaged pickle may raise anything
        raise UserError(f"cannot load {path}: {' '.join(str(error).split())[:200] or 'it is cut short'}") from None
    if not isinstance(content, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
        raise UserError(f"cannot load {path}: it holds more than tensors by their names")
    return content
