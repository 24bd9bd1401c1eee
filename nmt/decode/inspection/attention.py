"""The attention weights of one pair, which the fused kernels never materialize."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nmt.errors import UserError
from nmt.models.contract import Model
from nmt.models.layers.attention import Attention, CrossAttention
from nmt.models.lstm import LSTM
from nmt.ops.attention import Mask, attention_weights
from nmt.ops.backend import Backend

_LOCK = threading.Lock()  # recording swaps the backends of a model's blocks


@dataclass(frozen=True)
class AttentionWeights:
    """Each tensor is [layers, heads, queries, keys]. Query i of the decoder is the step that predicts `target[i]`."""

    source: list[str]  # the pieces, with any prefix, and EOS
    target: list[str]
    cross: Tensor  # [layers, heads, target, source]
    encoder: Tensor | None  # self-attention, which an LSTM lacks
    decoder: Tensor | None  # its keys are the decoder's inputs: BOS, and then `target[:-1]`


@torch.no_grad()
def record_attention(model: Model, source: Sequence[int], inputs: Sequence[int]) -> list[Any]:
    """Return the cross, encoder and decoder weights, for the ids that the encoder and the decoder read."""
    device = next(model.parameters()).device
    source_ids, target_ids = (torch.tensor([ids], device=device) for ids in (source, inputs))
    cross: list[Tensor] = []
    own: list[Tensor] = []
    with _LOCK, _recording(model, cross, own):
        memory = model.encode(source_ids, torch.ones_like(source_ids, dtype=torch.bool))
        encoder_layers = len(own)
        cross.clear()  # a subclass's encoder may have cross-attention of its own
        model.decode(target_ids, torch.ones_like(target_ids, dtype=torch.bool), memory)
    if not cross:
        raise UserError(f"{type(model).__name__} computes its own cross-attention; put a hook on translator.model")
    cross = [torch.cat(cross, dim=1)] if isinstance(model, LSTM) else cross  # it attends one step at a time
    return [_stack(layers) for layers in (cross, own[:encoder_layers], own[encoder_layers:])]


def _stack(layers: list[Tensor]) -> Tensor | None:
    if len({layer.shape for layer in layers}) > 1:
        raise UserError("this model's attention blocks differ in shape; put a hook on translator.model")
    return torch.stack(layers).cpu() if layers else None


@contextmanager
def _recording(model: Model, cross: list[Tensor], own: list[Tensor]) -> Iterator[None]:
    if isinstance(model, LSTM):
        with _RecordSoftmax(cross):
            yield
        return
    backends = {block: block.backend for block in model.modules() if isinstance(block, Attention)}
    try:
        for block in backends:
            block.backend = _RecordingBackend(cross if isinstance(block, CrossAttention) else own)
        yield
    finally:
        for block, backend in backends.items():
            block.backend = backend


class _RecordingBackend(Backend):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weights, self._thread = weights, threading.get_ident()

    def attention(self, query: Tensor, kv: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0) -> Tensor:
        if threading.get_ident() == self._thread:  # an engine may be using the model too
            self._weights.append(attention_weights(query, kv, mask, scale)[0])
        return super().attention(query, kv, mask, scale, dropout_rate)


class _RecordSoftmax(TorchFunctionMode):
    """The LSTM's only softmax is its attention."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weights = weights

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.softmax:
            self._weights.append(result)
        return result
