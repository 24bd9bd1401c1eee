"""The GEMMs of training on a CPU. The reference is `@`.

Our kernel handles fp32, and bf16 on a CPU with AVX-512 BF16 or AMX. It takes any shape, whereas torch compiles and
keeps code for each new one. Everything else falls back to torch's GEMM.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nmt.ops.cpu.epilogue import Epilogue
from nmt.ops.cpu.native import Kernels

_caches: list[dict[tuple[object, ...], "PrepackedMatrix"]] = []


class PrepackedMatrix:
    """A GEMM's right operand [depth, columns], cast and prepacked once for any number of GEMMs. It has no gradient."""

    def __init__(self, kernels: Kernels | None, matrix: Tensor, dtype: torch.dtype) -> None:
        self._kernels, self._dtype, (self._depth, self.columns) = kernels, dtype, matrix.shape
        self._is_prepacked = kernels is not None and kernels.trains_in(dtype)
        if not (kernels and self._is_prepacked):
            self._data = matrix.detach().to(dtype)
            return
        group, panel = 4 // dtype.itemsize, kernels.build.panel
        self._groups, is_transposed = -(-self._depth // group), not matrix.is_contiguous()
        self._data = torch.empty(self._groups * group * (self.columns + -self.columns % panel), dtype=dtype)
        stored = matrix.T.contiguous() if is_transposed else matrix
        kernels("prepack", stored, self._depth, self.columns, is_transposed, self._data)

    def gemm(self, x: Tensor, epilogue: Epilogue) -> Tensor:
        """epilogue(x @ self), for x [..., depth]."""
        if x.size(-1) != self._depth:
            raise RuntimeError(f"cannot multiply {[*x.shape]} by {[self._depth, self.columns]}")
        x = x.to(self._dtype)
        if not self._is_prepacked:
            return epilogue.torch_gemm(self._kernels, x, self._data)
        if self._depth % (4 // x.itemsize):
            x = F.pad(x, (0, 1))
        return self._run(x.contiguous(), x.shape[:-1].numel(), False, epilogue)

    def gemm_transposed(self, left: "PrepackedMatrix", epilogue: Epilogue) -> Tensor:
        """epilogue(left.T @ self), for weight gradients."""
        assert (left._depth, left._dtype) == (self._depth, self._dtype)
        if not self._is_prepacked:
            return epilogue.torch_gemm(self._kernels, left._data.T, self._data)
        return self._run(left._data, left.columns, True, epilogue)

    def _run(self, left: Tensor, rows: int, is_left_prepacked: bool, epilogue: Epilogue) -> Tensor:
        assert self._kernels
        call = ctypes.byref(epilogue.struct(rows, self.columns))
        self._kernels("gemm", left, rows, self._groups, is_left_prepacked, self._data, call)
        return epilogue.y


def weight_gradient(kernels: Kernels | None, gradient: Tensor, x: Tensor) -> Tensor:
    """gradient.T @ x in fp32, for a layer whose input was x [rows, inputs]."""
    left, right = (PrepackedMatrix(kernels, side, x.dtype) for side in (gradient, x))
    return right.gemm_transposed(left, Epilogue(x.new_empty(left.columns, right.columns, dtype=torch.float32)))


def sparse_gemm(kernels: Kernels, left: Tensor, right: Tensor, epilogue: Epilogue) -> Tensor:
    """epilogue(left @ right) in fp32, skipping the zeros of `left`. It is faster if they are a third or more."""
    (rows, depth), is_transposed = left.shape, not left.is_contiguous()
    if depth != len(right):
        raise RuntimeError(f"cannot multiply {[*left.shape]} by {[*right.shape]}")
    stored, call = left.T.contiguous() if is_transposed else left, ctypes.byref(epilogue.struct(rows, right.size(1)))
    kernels("sparse_gemm", stored, rows, depth, is_transposed, right.float().contiguous(), call)
    return epilogue.y


@contextmanager
def prepack_cache() -> Iterator[None]:
    """Prepack each weight only once within the block: for an update's micro-batches, and for reused layers."""
    _caches.append({})
    try:
        yield
    finally:
        _caches.pop()


def prepack_weight(kernels: Kernels | None, weight: Tensor, dtype: torch.dtype, is_transposed: bool) -> PrepackedMatrix:
    if not (_caches and kernels and isinstance(weight, nn.Parameter)):
        return PrepackedMatrix(kernels, weight.T if is_transposed else weight, dtype)
    cache, key = _caches[-1], (weight, weight._version, kernels, dtype, is_transposed)
    if key not in cache:
        cache[key] = PrepackedMatrix(kernels, weight.T if is_transposed else weight, dtype)
    return cache[key]
