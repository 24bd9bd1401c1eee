"""A linear layer whose weights are laid out once, in the order in which the kernel reads them."""

import ctypes
import math
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.ops.activation import ACTIVATION_CODES
from nmt.ops.cpu.allocator import zero_pages
from nmt.ops.cpu.native import Kernels
from nmt.ops.cpu.quantization import quantize_weight

_OUTPUTS_AT_A_TIME = 512  # whole panels; packing a vocabulary's weights at once would set the peak of memory
_LARGE_OUTPUT = 2**22  # numbers; glibc would map these anew for each call, in small pages


class _Layer(ctypes.Structure):
    """`Layer` in kernels/linear.h."""

    _fields_ = (
        *((name, c_int64) for name in ("inputs", "outputs", "weight_bytes")),
        *((name, c_void_p) for name in ("panels", "bias", "steps", "totals")),
        ("gives_bf16", c_int64),
    )


class PrepackedLinear:
    """Takes fp32, and multiplies in `dtype`. The reference is `linear_reference`, or in int8, `QuantizedLinear`."""

    def __init__(
        self, kernels: Kernels, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, gives_bf16: bool = False
    ) -> None:
        assert dtype in (torch.float32, torch.int8) or (dtype == torch.bfloat16 and kernels.has_bf16)
        self._kernels, (self.outputs, self.inputs) = kernels, weight.shape
        self.output_type = torch.bfloat16 if gives_bf16 else torch.float32
        panel, group = kernels.build.panel, 4 // dtype.itemsize
        outputs, inputs = self.outputs + -self.outputs % panel, self.inputs + (-self.inputs % 8 if group > 1 else 0)
        panels = zero_pages((outputs // panel, inputs // group, panel, group), dtype)
        biases, steps, totals = (
            panels.new_zeros(outputs, dtype=kind) for kind in (torch.float32,) * 2 + (torch.int32,)
        )
        if bias is not None:
            biases[: self.outputs] = bias
        for start in range(0, outputs, _OUTPUTS_AT_A_TIME):
            end = min(start + _OUTPUTS_AT_A_TIME, outputs)
            part = F.pad(weight[start:end].float(), (0, inputs - self.inputs, 0, max(end - self.outputs, 0)))
            if dtype == torch.int8:
                part, steps[start:end] = quantize_weight(part, kernels.build.sums_in_16_bits)
                totals[start:end] = part.sum(1)
            panels[start // panel : end // panel] = (
                part.to(dtype).view(-1, panel, inputs // group, group).transpose(1, 2)
            )
        self._kept = panels, biases, steps, totals
        self._layer = _Layer(self.inputs, self.outputs, dtype.itemsize, *map(Tensor.data_ptr, self._kept), gives_bf16)
        self.address = ctypes.addressof(self._layer)

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        *rows, inputs = x.shape
        if inputs != self.inputs or not (x.is_floating_point() and x.is_cpu):
            raise RuntimeError(f"this layer takes floats [..., {self.inputs}] on the CPU, not {x.dtype} {[*x.shape]}")
        x, shape, kind = x.float().contiguous(), (*rows, self.outputs), self.output_type  # autocast may have narrowed x
        y = zero_pages(shape, kind) if math.prod(shape) >= _LARGE_OUTPUT else x.new_empty(shape, dtype=kind)
        is_fused = residual is not None and residual.shape == y.shape and residual.dtype == x.dtype
        added = residual.data_ptr() if residual is not None and is_fused and residual.is_contiguous() else None
        code = ACTIVATION_CODES[activation]
        self._kernels("linear", self.address, x.data_ptr(), x.numel() // inputs, code, added, y.data_ptr())
        return y if residual is None or added else residual + y
