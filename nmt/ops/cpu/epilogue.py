"""The GEMM epilogue: bias, ReLU, dropout and residual, applied before the result is stored to save passes over it."""

import ctypes
from ctypes import c_double, c_int64, c_uint64
from typing import NamedTuple

import torch
from torch import Tensor

from nmt.ops.cpu.native import Kernels, TensorArgument


class DropoutMask(ctypes.Structure):
    """The seed and rate of one dropout mask, which is the same on every use. `Dropout` in kernels/epilogue.h."""

    _fields_ = (("seed", c_uint64), ("threshold", c_uint64), ("scale", c_double))

    @classmethod
    def sample(cls, rate: float) -> "DropoutMask":
        """The seed comes from torch's generator, so checkpoints restore it."""
        if not rate:
            return _NO_DROPOUT
        return cls(int(torch.randint(2**63 - 1, ())), min(round(rate * 2**32), 2**32 - 1), 1 / (1 - rate))


_NO_DROPOUT = DropoutMask(0, 0, 1.0)


class _Epilogue(ctypes.Structure):
    """`Epilogue` in kernels/epilogue.h."""

    _fields_ = (
        *((name, TensorArgument) for name in ("y", "bias", "residual")),
        *((name, c_int64) for name in ("columns", "has_relu")),
        ("dropout", DropoutMask),
    )


class Epilogue(NamedTuple):
    """y = dropout(relu(x + bias)) + residual. The tensors are contiguous, and the residual may be y."""

    y: Tensor
    bias: Tensor | None = None
    has_relu: bool = False
    mask: DropoutMask = _NO_DROPOUT
    residual: Tensor | None = None

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        rows, columns = x.shape[:-1].numel(), x.size(-1)
        kernels("apply_epilogue", x.contiguous(), rows, ctypes.byref(self.struct(rows, columns)))
        return self.y

    def struct(self, rows: int, columns: int) -> _Epilogue:
        y, bias, has_relu, mask, residual = self
        assert y.numel() == rows * columns and (residual is None or residual.shape == y.shape)
        assert bias is None or bias.numel() == columns
        return _Epilogue(*map(TensorArgument.from_param, (y, bias, residual)), columns, has_relu, mask)

    def torch_gemm(self, kernels: Kernels | None, left: Tensor, right: Tensor) -> Tensor:
        """Apply it to torch's left @ right. Without kernels, it must have no ReLU or dropout, and a residual is y."""
        y, bias, has_relu, mask, residual = self
        is_linear = not (has_relu or mask.threshold) and (residual is None or residual is y)
        if is_linear and y.dtype == left.dtype:
            rows, out = left.reshape(-1, left.size(-1)), y.view(-1, y.size(-1))
            torch.mm(rows, right, out=out) if residual is None else out.addmm_(rows, right)
        elif is_linear and _supports_fp32_output(left) and right.dim() == left.dim() == 2:
            if residual is None:
                torch.mm(left, right, y.dtype, out=y)
            else:
                y.add_(torch.mm(left, right, y.dtype))
        elif kernels:
            return self(kernels, left @ right)
        else:
            assert is_linear
            y.copy_(left @ right) if residual is None else y.add_(left @ right)
        return y if bias is None else y.add_(bias)


def _supports_fp32_output(left: Tensor) -> bool:
    """A GPU's GEMM accumulates in fp32. Before Ampere, it can write fp32 only from fp16 inputs."""
    return left.is_cuda and (left.dtype == torch.float16 or torch.cuda.get_device_capability(left.device)[0] >= 8)
