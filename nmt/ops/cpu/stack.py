"""A Transformer's layers in one call of a kernel. The reference is the modules that they were packed from."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import cast

import torch
from torch import Tensor

from nmt.ops.activation import ACTIVATION_CODES
from nmt.ops.attention import Mask
from nmt.ops.backend import DecoderCaches, PrepackedBlock
from nmt.ops.cached_attention import SlotMask
from nmt.ops.cpu.attention import AttentionCall
from nmt.ops.cpu.linear import PrepackedLinear
from nmt.ops.cpu.native import Kernels


class _Block(ctypes.Structure):
    """`Block` in kernels/stack.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("gain", "bias")),
        ("epsilon", c_double),
        *((name, c_void_p) for name in ("first", "second", "output")),
    )


class _Stack(ctypes.Structure):
    """`Stack` in kernels/stack.h."""

    _fields_ = (
        ("blocks", ctypes.POINTER(_Block)),
        *((name, c_int64) for name in ("layers", "width", "widest", "is_post_norm", "activation")),
    )


class FusedStack:
    def __init__(
        self,
        kernels: Kernels,
        layers: Sequence[Sequence[PrepackedBlock]],
        heads: int,
        scale: float,
        post_norm: bool,
        activation: str,
    ) -> None:
        self._kernels, self._layers, self._heads, self._scale = kernels, layers, heads, scale
        blocks = [block for layer in layers for block in layer]
        firsts, key_value = (
            [cast(PrepackedLinear, block.first) for block in blocks],
            cast(PrepackedLinear, blocks[0].second),
        )
        self.head_width, self._key_type = firsts[0].outputs // heads, key_value.output_type
        self._width, widest = key_value.inputs, max(layer.outputs for layer in (key_value, *firsts))
        mirrored = (_Block * len(blocks))(*map(_mirror, blocks))
        self._stack = _Stack(mirrored, len(layers), self._width, widest, post_norm, ACTIVATION_CODES[activation])

    def __call__(self, x: Tensor, within: Mask | SlotMask, caches: DecoderCaches | None = None) -> Tensor:
        """x is [sentences, queries, width]."""
        if x.dtype != torch.float32 or x.size(2) != self._width:
            raise RuntimeError(f"these layers take float32 [..., {self._width}], not {x.dtype} {[*x.shape]}")
        x, rest = x.clone(memory_format=torch.contiguous_format), (None,) * 4
        inner = self._attention(x, within)
        if caches:
            outer = self._attention(x, caches.across)
            own, sources = self._keys(caches.own, inner), self._keys(caches.sources, outer)
            open_rows = None if caches.open_rows is None else caches.open_rows.data_ptr()
            rest = own, open_rows, ctypes.byref(outer), sources  # type: ignore[assignment]
        sin_cos = None if within.sin_cos is None else within.sin_cos.expand(*x.shape[:2], self.head_width).contiguous()
        inputs = x.data_ptr(), None if sin_cos is None else sin_cos.data_ptr()
        self._kernels("run_stack", ctypes.byref(self._stack), *inputs, ctypes.byref(inner), *rest)
        return x

    def _attention(self, x: Tensor, mask: Mask | SlotMask) -> AttentionCall:
        return AttentionCall((*x.shape[:2], self._heads, self.head_width), self._key_type, mask, self._scale)

    def _keys(self, tensors: Sequence[Tensor], call: AttentionCall) -> ctypes.Array[c_int64]:
        """An array of `Keys` in kernels/stack.h. All layers' are made alike, so the first stands for them."""
        stride = call.sentence_stride_of(tensors[0])
        return (c_int64 * (2 * len(self._layers)))(*(one for keys in tensors for one in (keys.data_ptr(), stride)))


def _mirror(block: PrepackedBlock) -> _Block:
    bias = block.norm[1].data_ptr() if len(block.norm) > 1 else None
    layers = (layer and cast(PrepackedLinear, layer).address for layer in (block.first, block.second, block.output))
    return _Block(block.norm.data_ptr(), bias, block.epsilon, *layers)
