"""The output layer in int8."""

from typing import cast

import torch
from torch import Tensor

from nmt.io.lazy_tensors import LazyTensor, Weight
from nmt.ops.backend import Backend
from nmt.ops.cpu.linear import PrepackedLinear

_MIN_SCALE = 1e-12


class SmoothedLogits:
    """An int8 output layer whose logits are right up to a constant per row, which the softmax ignores.

    Trained models have a few outlier activations, in channels whose weights barely vary across the vocabulary. They
    would set the quantization scale of the whole row. So the weights are centered over the vocabulary, and each
    channel's scale moves from the weights to the activations.
    """

    def __init__(self, weight: Weight, bias: Tensor | None, backend: Backend) -> None:
        weight = weight if isinstance(weight, LazyTensor) else LazyTensor.of(weight)
        self.mean = mean = weight.column_sums() / len(weight)
        centered = weight.map(lambda rows: rows.sub_(mean))
        self.scales = scales = centered.map(Tensor.square_).column_sums().sqrt().clamp(min=_MIN_SCALE)
        self.layer = cast(PrepackedLinear, backend.prepack(centered.map(lambda rows: rows.div_(scales)), bias))

    def rows(self, indices: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.layer.rows(indices), self.scales)

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        return self.layer(x * self.scales, activation, residual)
