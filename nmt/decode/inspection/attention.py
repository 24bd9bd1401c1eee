"""The attention weights of one pair, which the fused kernels never materialize."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nmt.errors import UserError
from nmt.models.contract import Model
from nmt.models.layers.attention_hook import recording_attention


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
    encoder: list[Tensor] = []
    decoder: list[Tensor] = []
    with recording_attention(len(source), encoder):
        memory = model.encode(source_ids, torch.ones_like(source_ids, dtype=torch.bool))
    with recording_attention(len(inputs), decoder) as cross:
        model.decode(target_ids, torch.ones_like(target_ids, dtype=torch.bool), memory)
    if not cross:
        raise UserError(f"{type(model).__name__} computes its own cross-attention; put a hook on translator.model")
    return [_stack(layers) for layers in (cross, encoder, decoder)]


def _stack(layers: list[Tensor]) -> Tensor | None:
    if len({layer.shape for layer in layers}) > 1:
        raise UserError("this model's attention blocks differ in shape; put a hook on translator.model")
    return torch.cat(layers).cpu() if layers else None
