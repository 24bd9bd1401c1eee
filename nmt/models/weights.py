"""Tensors on disk, as safetensors."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from nmt.errors import UserError
from nmt.files import atomic_path


def distinct_weights(model: nn.Module) -> dict[str, Tensor]:
    """The model's state, with each tied tensor under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """The inverse of `distinct_weights`."""
    if odd_names := weights.keys() ^ distinct_weights(model).keys():
        raise RuntimeError(f"the weights and the architecture differ in {min(odd_names)}")
    model.load_state_dict(weights, strict=False)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    try:
        with atomic_path(path) as partial:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, partial, metadata)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {path}: {error}; what was saved earlier is kept") from None
