"""What a kernel does to its result before it stores it, so that this costs no passes of its own."""

import ctypes
from ctypes import c_double, c_int64, c_uint64
from typing import NamedTuple

import torch
from torch import Tensor

from nmt.ops.cpu.native import Kernels, Numbers


class Draw(ctypes.Structure):
    """One draw of dropout, which gives the same mask each time that it is used. `Dropout` in kernels/epilogue.h."""

    _fields_ = (("seed", c_uint64), ("threshold", c_uint64), ("scale", c_double))

    @classmethod
    def at(cls, rate: float) -> "Draw":
        """The seed comes from torch's generator, and so is saved and restored with it."""
        if not rate:
            return _NO_DROPOUT
        return cls(int(torch.randint(2**63 - 1, ())), min(round(rate * 2**32), 2**32 - 1), 1 / (1 - rate))


_NO_DROPOUT = Draw(0, 0, 1.0)


class _Call(ctypes.Structure):
    """`Epilogue` in kernels/epilogue.h."""

    _fields_ = (
        *((name, Numbers) for name in ("y", "bias", "residual")),
        *((name, c_int64) for name in ("columns", "has_relu")),
        ("dropout", Draw),
    )


class Epilogue(NamedTuple):
    """y = dropout(relu(x + bias)) + residual. The tensors are contiguous, and the residual may be y."""

    y: Tensor
    bias: Tensor | None = None
    has_relu: bool = False
    draw: Draw = _NO_DROPOUT
    residual: Tensor | None = None

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        rows, columns = x.shape[:-1].numel(), x.size(-1)
        kernels("finish", x.contiguous(), rows, ctypes.byref(self.call(rows, columns)))
        return self.y

    def call(self, rows: int, columns: int) -> _Call:
        y, bias, has_relu, draw, residual = self
        assert y.numel() == rows * columns and (residual is None or residual.shape == y.shape)
        assert bias is None or bias.numel() == columns
        return _Call(*map(Numbers.from_param, (y, bias, residual)), columns, has_relu, draw)

    def torch_gemm(self, kernels: Kernels | None, left: Tensor, right: Tensor) -> Tensor:
        """With torch's product. Without kernels, there is neither ReLU nor dropout, and any residual is y."""
        y, bias, has_relu, draw, residual = self
        is_plain = not (has_relu or draw.threshold) and (residual is None or residual is y)
        if is_plain and y.dtype == left.dtype:
            rows, out = left.reshape(-1, left.size(-1)), y.view(-1, y.size(-1))
            torch.mm(rows, right, out=out) if residual is None else out.addmm_(rows, right)
        elif is_plain and _can_store_its_sums(left) and right.dim() == left.dim() == 2:
            if residual is None:
                torch.mm(left, right, y.dtype, out=y)
            else:
                y.add_(torch.mm(left, right, y.dtype))
        elif kernels:
            return self(kernels, left @ right)
        else:
            assert is_plain
            y.copy_(left @ right) if residual is None else y.add_(left @ right)
        return y if bias is None else y.add_(bias)


def _can_store_its_sums(left: Tensor) -> bool:
    """A GPU's product sums in fp32. Before Ampere, it can store that only from fp16."""
    return left.is_cuda and (left.dtype == torch.float16 or torch.cuda.get_device_capability(left.device)[0] >= 8)
