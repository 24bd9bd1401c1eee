"""Weight prepacking: a linear layer for inference, with its weights in the order in which the GEMM reads them."""

import ctypes
import math
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.io.lazy_tensors import Weight
from nmt.ops.activation import ACTIVATION_CODES
from nmt.ops.cpu.allocator import zero_pages
from nmt.ops.cpu.native import Kernels
from nmt.ops.cpu.quantization import quantize_weight

_OUTPUTS_PER_CHUNK = 512  # whole panels; prepacking a whole output layer at once would raise the peak memory
_LARGE_OUTPUT = 2**22  # elements; glibc would mmap a larger output on every call, in small pages


class Layer(ctypes.Structure):
    """`Layer` in kernels/linear.h."""

    _fields_ = (
        *((name, c_int64) for name in ("inputs", "outputs", "weight_bytes")),
        *((name, c_void_p) for name in ("panels", "bias", "scales", "weight_sums")),
        ("outputs_bf16", c_int64),
    )


class PrepackedWeights:
    """The buffers of a `Layer`, which start as zeros. They are padded to whole panels of outputs."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, panel: int, is_sparse: bool = False) -> None:
        count, group = math.ceil(outputs / panel), 4 // dtype.itemsize
        groups = (inputs + (-inputs % 8 if group > 1 else 0)) // group
        self.panels = zero_pages((count, groups, panel, group), dtype, is_sparse=is_sparse)
        self.biases, self.scales = (self.panels.new_zeros(count * panel, dtype=torch.float32) for _ in range(2))
        self.weight_sums = self.panels.new_zeros(count * panel, dtype=torch.int32)
        pointers = map(Tensor.data_ptr, (self.panels, self.biases, self.scales, self.weight_sums))
        self.layer = Layer(inputs, outputs, dtype.itemsize, *pointers)


class PrepackedLinear:
    """Takes fp32 and multiplies in `dtype`. The reference is `linear_reference`, or for int8, `QuantizedLinear`."""

    def __init__(
        self, kernels: Kernels, weight: Weight, bias: Tensor | None, dtype: torch.dtype, outputs_bf16: bool = False
    ) -> None:
        assert dtype in (torch.float32, torch.int8) or (dtype == torch.bfloat16 and kernels.has_bf16)
        self.kernels, self.dtype, (self.outputs, self.inputs) = kernels, dtype, weight.shape
        self.output_dtype = torch.bfloat16 if outputs_bf16 else torch.float32
        self._weights = weights = PrepackedWeights(self.outputs, self.inputs, dtype, kernels.build.panel)
        count, groups, panel, group = weights.panels.shape
        if bias is not None:
            weights.biases[: self.outputs] = bias
        for start in range(0, count * panel, _OUTPUTS_PER_CHUNK):
            end = min(start + _OUTPUTS_PER_CHUNK, count * panel)
            part = F.pad(weight[start:end].float(), (0, groups * group - self.inputs, 0, max(end - self.outputs, 0)))
            if dtype == torch.int8:
                part, weights.scales[start:end] = quantize_weight(part, kernels.build.sums_in_16_bits)
                weights.weight_sums[start:end] = part.sum(1)
            part = part.to(dtype).view(-1, panel, groups, group)
            weights.panels[start // panel : end // panel] = part.transpose(1, 2)
        weights.layer.outputs_bf16, self.address = outputs_bf16, ctypes.addressof(weights.layer)

    def rows(self, indices: Tensor) -> Tensor:
        """Map indices [...] to those rows of the weight [..., inputs], in fp32 and as they were rounded."""
        panels, scales = self._weights.panels, self._weights.scales
        rows = panels[indices // panels.size(2), :, indices % panels.size(2)].flatten(-2)[..., : self.inputs].float()
        return rows.mul_(scales[indices, None]) if panels.dtype == torch.int8 else rows

    def checked(self, x: Tensor) -> Tensor:
        """The input as the kernels read it."""
        if x.size(-1) != self.inputs or not (x.is_floating_point() and x.is_cpu):
            raise RuntimeError(f"this layer takes floats [..., {self.inputs}] on the CPU, not {x.dtype} {[*x.shape]}")
        return x.float().contiguous()  # autocast may pass bf16

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        x, shape, dtype = self.checked(x), (*x.shape[:-1], self.outputs), self.output_dtype
        y = zero_pages(shape, dtype) if math.prod(shape) >= _LARGE_OUTPUT else x.new_empty(shape, dtype=dtype)
        is_fused = residual is not None and residual.shape == y.shape and residual.dtype == x.dtype
        added = residual.data_ptr() if residual is not None and is_fused and residual.is_contiguous() else None
        code = ACTIVATION_CODES[activation]
        self.kernels("linear", self.address, x.data_ptr(), x.numel() // self.inputs, code, added, y.data_ptr())
        return y if residual is None or added else residual + y
