"""Storing the state of a user's callback or optimizer as JSON and tensors, so that it comes back with its types."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmt.errors import UserError

_SEQUENCES: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (int, float, list, set, dict)}  # of a defaultdict


def encode_state(state: object, owner: str, weights: Sequence[Tensor] = ()) -> dict[str, Any]:
    """Return a copy for a checkpoint. Any of `weights` is stored as a reference. `owner` is for the error message."""
    tensors: dict[str, Tensor] = {}
    indices = {weight: index for index, weight in enumerate(weights)}

    def encode(value: Any) -> Any:
        cls = type(value)
        if cls in (type(None), bool, int, float, str):
            return value
        if isinstance(value, Tensor) and value in indices:
            return ["weight", indices[value]]
        if isinstance(value, Tensor) and value.layout == torch.strided:
            tensors[key := str(len(tensors))] = value.detach().to("cpu", copy=True)  # a file cannot hold views
            return ["tensor", key, value.is_cpu]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
            return ["numpy", value.tolist(), value.dtype.str, value.shape if isinstance(value, np.ndarray) else None]
        if isinstance(value, Path):
            return ["Path", str(value)]
        if cls in _SEQUENCES.values():
            return [cls.__name__, list(map(encode, value))]
        if cls is deque:
            return ["deque", list(map(encode, value)), value.maxlen]
        if cls in _MAPPINGS.values():
            return [cls.__name__, list(map(encode, value.items()))]
        if cls is defaultdict and value.default_factory in _FACTORIES.values():
            return ["defaultdict", list(map(encode, value.items())), value.default_factory.__name__]
        raise UserError(
            f"the state of {owner} has a {cls.__name__}, and checkpoints hold nothing pickled; make its state_dict "
            "return tensors, numbers and text, or lists and dicts of them"
        )

    return {"tree": encode(state), "tensors": tensors}


def decode_state(stored: dict[str, Any], device: torch.device, weights: Sequence[Tensor] = ()) -> Any:
    """The inverse of `encode_state`. Tensors that were on a GPU go to `device`."""

    def decode(node: Any) -> Any:
        match node:
            case ["weight", index]:
                return weights[index]
            case ["tensor", key, is_cpu]:
                return stored["tensors"][key].to("cpu" if is_cpu else device, copy=True)
            case ["numpy", values, dtype, shape]:
                return np.array(values, dtype)[()] if shape is None else np.array(values, dtype).reshape(shape)
            case ["Path", text]:
                return Path(text)
            case ["deque", items, max_length]:
                return deque(map(decode, items), max_length)
            case ["defaultdict", items, factory]:
                return defaultdict(_FACTORIES[factory], map(decode, items))
            case [name, items] if name in _MAPPINGS:
                return _MAPPINGS[name](dict(map(decode, items)))
            case [name, items]:
                return _SEQUENCES[name](map(decode, items))
        return node

    return decode(stored["tree"])
