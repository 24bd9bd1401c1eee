"""An int8 linear layer in NumPy integers. The GEMM is exact, so a kernel may differ from it only by fp32 rounding."""

import numpy as np
import torch

from nmt.io.lazy_tensors import as_tensor
from nmt.ops.activation import ACTIVATIONS
from nmt.ops.backend import Backend
from nmt.ops.cpu.backend import CpuBackend
from nmt.ops.cpu.quantization import quantize_weight
from nmt.ops.norm import normalize_in_kernel


def quantized_weight(weight, sums_in_16_bits):
    """The scales and the rounding are checked against their definition. Only near-ties are left to the product."""
    exact = weight.double().numpy()
    scales = np.abs(exact).max(1) / 127
    if sums_in_16_bits:
        eights = np.pad(exact, [(0, 0), (0, -exact.shape[1] % 8)]).reshape(len(exact), -1, 8)
        fours = eights[:, :, [[0, 1, 4, 5], [2, 3, 6, 7]]]
        scales = np.maximum(fours.clip(min=0).sum(3), -fours.clip(max=0).sum(3)).max((1, 2)) / 126
    integers, actual_scales = (part.double().numpy() for part in quantize_weight(weight.float(), sums_in_16_bits))
    np.testing.assert_allclose(actual_scales, scales.clip(min=1e-30), rtol=5e-7)
    assert np.abs(integers - exact / actual_scales[:, None]).max() < 0.5001, "weights are not rounded to nearest"
    return integers.astype(np.int64), actual_scales


def quantized_rows(x):
    """Each row's bytes minus its zero point, and its scale. It works in fp32, so ties fall as in the kernel."""
    below, above = -x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
    scales = np.maximum((above + below) / np.float32(255), np.float32(1e-30))
    inverses = np.float32(1) / scales
    zero_points = np.rint(below * inverses).astype(np.int64)
    return (np.rint(x * inverses).astype(np.int64) + zero_points).clip(0, 255) - zero_points, scales.astype(np.float64)


class CheckedInt8Linear:
    """Wraps an int8 layer, and asserts that each of its results matches the integer reference."""

    def __init__(self, layer, weight, bias=None, sums_in_16_bits=False):
        self.layer, self.calls = layer, 0
        self.weight, self.scales = quantized_weight(as_tensor(weight).detach(), sums_in_16_bits)
        self.bias = torch.zeros(()) if bias is None else bias.detach().double()

    def __call__(self, x, activation=None, residual=None):
        rows, scales = quantized_rows(x.detach().float().numpy())
        gemm = torch.from_numpy((rows @ self.weight.T) * scales * self.scales)
        added = torch.zeros(()) if residual is None else residual.double()
        expected = ACTIVATIONS[activation](gemm + self.bias) + added
        actual = self.layer(x, activation, residual)
        tolerance = 1e-6 * (gemm.abs() + self.bias.abs() + added.abs())
        if actual.dtype == torch.bfloat16:
            tolerance += expected.abs() / 2**8
        error = (actual - expected).abs()
        assert (error <= tolerance).all(), f"off by {error.max():.2g} with weights of {self.weight.shape}"
        self.calls += 1
        return actual


def check_int8_layers(monkeypatch):
    """Check every int8 layer that a backend makes from now on, and turn off the fused stack. Returns the layers."""
    layers = []

    def checking(prepack):
        def checked(backend, weight, bias, *options):
            sums_in_16_bits = isinstance(backend, CpuBackend) and backend.kernels.build.sums_in_16_bits
            layers.append(CheckedInt8Linear(prepack(backend, weight, bias, *options), weight, bias, sums_in_16_bits))
            return layers[-1]

        return checked

    for cls in (Backend, CpuBackend):
        monkeypatch.setattr(cls, "prepack", checking(cls.prepack))
    monkeypatch.setattr(CpuBackend, "fuse", Backend.fuse)
    return layers


def use_the_stacks_norm(monkeypatch):
    """torch's layer norm differs from the fused stack's in the last bit, which quantization can turn into a level."""

    def normalize(backend, x, gain, bias, epsilon):
        return normalize_in_kernel(backend.kernels, x.contiguous(), gain, bias, epsilon, x.dtype)

    monkeypatch.setattr(CpuBackend, "normalize", normalize)
