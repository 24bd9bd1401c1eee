"""The matrix products of training, by the fastest route. The reference is `@`.

Our kernel serves fp32, and bf16 on a processor with AVX-512's or AMX's instructions for it.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nmt.ops.cpu.epilogue import Epilogue
from nmt.ops.cpu.native import Kernels


class PrepackedMatrix:
    """A matrix [depth, columns], cast to `dtype` and laid out for any number of products. It has no gradient."""

    def __init__(self, kernels: Kernels | None, matrix: Tensor, dtype: torch.dtype) -> None:
        self._kernels, self._dtype, (self._depth, self.columns) = kernels, dtype, matrix.shape
        self._is_packed = kernels is not None and kernels.trains_in(dtype)
        if not (kernels and self._is_packed):
            self._numbers = matrix.detach().to(dtype)
            return
        group, panel = 4 // dtype.itemsize, kernels.build.panel
        self._groups, is_transposed = -(-self._depth // group), not matrix.is_contiguous()
        self._numbers = torch.empty(self._groups * group * (self.columns + -self.columns % panel), dtype=dtype)
        stored = matrix.T.contiguous() if is_transposed else matrix
        kernels("pack", stored, self._depth, self.columns, is_transposed, self._numbers)

    def gemm(self, x: Tensor, finish: Epilogue) -> Tensor:
        """finish(x @ self), for x [..., depth]"""
        if x.size(-1) != self._depth:
            raise RuntimeError(f"cannot multiply {[*x.shape]} by {[self._depth, self.columns]}")
        x = x.to(self._dtype)
        if not self._is_packed:
            return finish.torch_gemm(self._kernels, x, self._numbers)
        if self._depth % (4 // x.itemsize):
            x = F.pad(x, (0, 1))
        return self._multiply(x.contiguous(), x.shape[:-1].numel(), False, finish)

    def gemm_transposed(self, left: "PrepackedMatrix", finish: Epilogue) -> Tensor:
        """finish(left.T @ self), which is how a weight's gradient is made."""
        assert (left._depth, left._dtype) == (self._depth, self._dtype)
        if not self._is_packed:
            return finish.torch_gemm(self._kernels, left._numbers.T, self._numbers)
        return self._multiply(left._numbers, left.columns, True, finish)

    def _multiply(self, left: Tensor, rows: int, is_packed: bool, finish: Epilogue) -> Tensor:
        assert self._kernels
        call = ctypes.byref(finish.call(rows, self.columns))
        self._kernels("multiply", left, rows, self._groups, is_packed, self._numbers, call)
        return finish.y


def weight_gradient(kernels: Kernels | None, gradient: Tensor, x: Tensor) -> Tensor:
    """gradient.T @ x in fp32, for a layer that took x [rows, inputs]."""
    left, right = (PrepackedMatrix(kernels, side, x.dtype) for side in (gradient, x))
    return right.gemm_transposed(left, Epilogue(x.new_empty(left.columns, right.columns, dtype=torch.float32)))


def sparse_product(kernels: Kernels, left: Tensor, right: Tensor, finish: Epilogue) -> Tensor:
    """finish(left @ right) in fp32, without the work for left's zeros. It pays where they are a third or more."""
    (rows, depth), is_transposed = left.shape, not left.is_contiguous()
    if depth != len(right):
        raise RuntimeError(f"cannot multiply {[*left.shape]} by {[*right.shape]}")
    stored, call = left.T.contiguous() if is_transposed else left, ctypes.byref(finish.call(rows, right.size(1)))
    kernels("multiply_sparse", stored, rows, depth, is_transposed, right.float().contiguous(), call)
    return finish.y


_kept: list[dict[tuple[object, ...], PrepackedMatrix]] = []


@contextmanager
def prepack_cache() -> Iterator[None]:
    """For the micro-batches of one update, and the steps that share a layer, which all see the same weights."""
    _kept.append({})
    try:
        yield
    finally:
        _kept.pop()


def as_matrix(kernels: Kernels | None, weight: Tensor, dtype: torch.dtype, is_transposed: bool) -> PrepackedMatrix:
    if not (_kept and kernels and isinstance(weight, nn.Parameter)):
        return PrepackedMatrix(kernels, weight.T if is_transposed else weight, dtype)
    kept, key = _kept[-1], (weight, weight._version, kernels, dtype, is_transposed)
    if key not in kept:
        kept[key] = PrepackedMatrix(kernels, weight.T if is_transposed else weight, dtype)
    return kept[key]
