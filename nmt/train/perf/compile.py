"""torch.compile and activation checkpointing (`train.recompute`), applied to each layer of a model.

Compiling fuses each dropout and residual sum with the next norm. Token counts are symbolic, so shapes share the code.
A model with dropout compiles twice: without it for the parity check, and with it for training.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nmt.errors import UserError
from nmt.models.config import LSTMConfig
from nmt.models.layers.blocks import ResidualBlock
from nmt.train.config import TrainConfig


def check_layer_options(config: TrainConfig) -> None:
    """Reject an unsuitable model early, before the data is read."""
    if isinstance(config.model, LSTMConfig) and (config.train.recompute or config.train.compile):
        raise _no_layers_error(config.train.recompute)


def _no_layers_error(recompute: bool) -> UserError:
    option = "train.recompute" if recompute else "train.compile"
    return UserError(f"{option} needs a Transformer of either kind, or layers in an nn.ModuleList; leave it out")


def wrap_layers(model: nn.Module, recompute: bool, use_compile: bool) -> None:
    """Wrap each layer's `forward`, replacing any earlier wrapper. Parameter names and validation are not affected."""
    layers = dict.fromkeys(_layers(model))
    for layer in layers:
        if isinstance(layer.forward, _ByGradMode):
            layer.forward = layer.forward.original
    if not (recompute or use_compile):
        return
    if not layers:
        raise _no_layers_error(recompute)
    for layer in layers:
        wrapped = torch.compile(layer.forward, dynamic=True) if use_compile else layer.forward
        if recompute:
            wrapped = partial(checkpoint, wrapped, use_reentrant=False)
        layer.forward = _ByGradMode(layer.forward, wrapped)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are residual blocks, or members of a ModuleList."""
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        yield from [child] if is_listed or isinstance(child, ResidualBlock) else _layers(child)


@dataclass(frozen=True)
class _ByGradMode:
    original: Callable[..., Any]
    wrapped: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.wrapped if torch.is_grad_enabled() else self.original)(*args, **kwargs)
