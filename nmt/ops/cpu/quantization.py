"""int8 arithmetic."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.activation import ACTIVATIONS

MAX_INT8_INPUTS = 2**16  # so that a sum of products fits in 32 bits
_SMALLEST_STEP = 1e-30


def quantize_weight(weight: Tensor, sums_in_16_bits: bool = False) -> tuple[Tensor, Tensor]:
    """Whole numbers [outputs, inputs] from -127 to 127, and the steps [outputs] that they count."""
    steps = torch.maximum(weight.amax(1), -weight.amin(1)) / 127
    if sums_in_16_bits:
        # Without VNNI, four products are added in 16 bits: of inputs 0, 1, 4 and 5 in each eight, and of the others.
        # With bytes up to 255, their weights of one sign may total 128, and rounding can add 2.
        fours = F.pad(weight, (0, -weight.size(1) % 8)).unflatten(1, (-1, 2, 2, 2))
        fours = fours.permute(2, 4, 0, 1, 3).reshape(4, len(weight), -1)  # sums over a leading dimension are faster
        steps = (fours.abs().sum(0) + fours.sum(0).abs()).amax(1) / (2 * 126)
    steps = steps.clamp(min=_SMALLEST_STEP)
    return (weight / steps[:, None]).round_(), steps


def _quantise_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, and the steps [..., 1] that they count. 256 levels span each row's own range, with one at 0."""
    below, above = (-x.amin(-1, keepdim=True)).clamp(min=0), x.amax(-1, keepdim=True).clamp(min=0)
    steps = ((above + below) / 255).clamp(min=_SMALLEST_STEP)
    zero = (below * (1 / steps)).round()
    return (x * (1 / steps)).round().clamp(-zero, 255 - zero), steps


class QuantizedLinear:
    """The reference for `PrepackedLinear` in int8. It multiplies in floating point, and so gains no speed."""

    def __init__(self, weight: Tensor, bias: Tensor | None, sums_in_16_bits: bool = False) -> None:
        self._weight, self._steps = quantize_weight(weight.float(), sums_in_16_bits)
        self._bias = 0.0 if bias is None else bias.float()

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        rows, steps = _quantise_rows(x)
        y = ACTIVATIONS[activation](F.linear(rows, self._weight) * (steps * self._steps) + self._bias)
        return y if residual is None else residual + y
