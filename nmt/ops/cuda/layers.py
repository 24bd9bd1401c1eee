"""Linear layers with cuBLAS epilogues, and LayerNorm and RMSNorm. The references are ops/linear.py and ops/norm.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.activation import ACTIVATIONS
from nmt.ops.cuda import ALIGNMENT, launch


class FusedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, owns_residual: bool) -> None:
        self._outputs, self._padding, self._owns_residual = len(weight), -len(weight) % ALIGNMENT, owns_residual
        self._weight = F.pad(weight, (0, 0, 0, self._padding)).T if self._padding else weight.detach().T
        self._bias = None if bias is None else F.pad(bias, (0, self._padding))
        self._relu_bias = weight.new_zeros(self._weight.size(1)) if self._bias is None else self._bias

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        rows, bias = x.reshape(-1, x.size(-1)), self._bias
        may_add_in_place = self._owns_residual and not (activation or self._padding)
        if may_add_in_place and residual is not None and residual.is_contiguous():
            residual.view(-1, self._outputs).addmm_(rows, self._weight)
            return residual if bias is None else residual.add_(bias)
        if activation == "relu":
            y = torch._addmm_activation(self._relu_bias, rows, self._weight)
        else:
            y = ACTIVATIONS[activation](rows @ self._weight if bias is None else bias.addmm(rows, self._weight))
        y = y.view(*x.shape[:-1], -1)
        y = y[..., : self._outputs] if self._padding else y
        return y if residual is None else residual + y


@triton.jit
def normalize_kernel(
    x: tl.tensor, gain: tl.tensor, bias: tl.tensor, y: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program per row. Without a bias, it computes RMSNorm."""
    columns, start = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * SIZE
    in_row = columns < SIZE
    row = tl.load(x + start + columns, in_row, 0.0).to(tl.float32)
    if bias is not None:
        row = tl.where(in_row, row - tl.sum(row, 0) / SIZE, 0.0)
    row *= tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon) * tl.load(gain + columns, in_row).to(tl.float32)
    if bias is not None:
        row += tl.load(bias + columns, in_row).to(tl.float32)
    tl.store(y + start + columns, row.to(y.dtype.element_ty), in_row)


def normalize(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    x, size = x.contiguous(), x.size(-1)
    y, block = torch.empty_like(x), triton.next_power_of_2(size)
    warps = min(max(block // 256, 1), 8)
    normalize_kernel[(x.numel() // size,)](x, gain, bias, y, float(epsilon), size, block, **launch(warps))
    return y
