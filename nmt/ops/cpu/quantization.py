"""int8 quantization: symmetric with a scale per output for weights, and dynamic asymmetric per row for activations."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.activation import ACTIVATIONS

MAX_INT8_INPUTS = 2**16  # so that a dot product fits in int32
_MIN_SCALE = 1e-30


def quantize_weight(weight: Tensor, sums_in_16_bits: bool = False) -> tuple[Tensor, Tensor]:
    """Return the quantized weight [outputs, inputs], as floats from -127 to 127, and its scales [outputs]."""
    scales = torch.maximum(weight.amax(1), -weight.amin(1)) / 127
    if sums_in_16_bits:
        # Without VNNI, four products are summed in int16: inputs 0, 1, 4 and 5 of every eight, and the other four. With
        # activations up to 255, their weights of one sign may total at most 128, of which rounding can add 2.
        fours = F.pad(weight, (0, -weight.size(1) % 8)).unflatten(1, (-1, 2, 2, 2))
        fours = fours.permute(2, 4, 0, 1, 3).reshape(4, len(weight), -1)  # sums over a leading dimension are faster
        scales = (fours.abs().sum(0) + fours.sum(0).abs()).amax(1) / (2 * 126)
    scales = scales.clamp(min=_MIN_SCALE)
    return (weight / scales[:, None]).round_(), scales


def _quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the quantized rows minus their zero points, and the scales [..., 1]. The 256 levels include an exact 0."""
    below, above = (-x.amin(-1, keepdim=True)).clamp(min=0), x.amax(-1, keepdim=True).clamp(min=0)
    scales = ((above + below) / 255).clamp(min=_MIN_SCALE)
    zero_point = (below * (1 / scales)).round()
    return (x * (1 / scales)).round().clamp(-zero_point, 255 - zero_point), scales


class QuantizedLinear:
    """The reference for `PrepackedLinear` in int8. It multiplies in floating point, so it is no faster than fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, sums_in_16_bits: bool = False) -> None:
        self._weight, self._scales = quantize_weight(weight.float(), sums_in_16_bits)
        self._bias = 0.0 if bias is None else bias.float()

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        rows, scales = _quantize_rows(x)
        y = ACTIVATIONS[activation](F.linear(rows, self._weight) * (scales * self._scales) + self._bias)
        return y if residual is None else residual + y
