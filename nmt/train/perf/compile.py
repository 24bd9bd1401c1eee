"""What training can do to each of a model's layers: compile it, or recompute its activations in the backward pass."""

from collections.abc import Callable, Iterator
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
    """What can be told before the data is read."""
    if isinstance(config.model, LSTMConfig) and (config.train.recompute or config.train.compile):
        raise _refusal(config.train.recompute)


def _refusal(recomputes: bool) -> UserError:
    key = "train.recompute" if recomputes else "train.compile"
    return UserError(f"{key} needs a Transformer of either kind, or layers in an nn.ModuleList; leave it out")


def wrap_layers(model: nn.Module, recomputes: bool, compiles: bool) -> None:
    """In place of any earlier wrapping. The weights keep their names, and validation runs the layers as they were."""
    layers = dict.fromkeys(_layers(model))
    for layer in layers:
        if isinstance(layer.forward, partial) and layer.forward.func is _by_mode:
            layer.forward = layer.forward.args[0]
    if not (recomputes or compiles):
        return
    if not layers:
        raise _refusal(recomputes)
    for layer in layers:
        wrapped = torch.compile(layer.forward, dynamic=True) if compiles else layer.forward
        if recomputes:
            wrapped = partial(checkpoint, wrapped, use_reentrant=False)
        layer.forward = partial(_by_mode, layer.forward, wrapped)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost that are blocks, or members of a list."""
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        yield from [child] if is_listed or isinstance(child, ResidualBlock) else _layers(child)


def _by_mode(plain: Callable[..., Any], learning: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    return (learning if torch.is_grad_enabled() else plain)(*arguments, **named)
