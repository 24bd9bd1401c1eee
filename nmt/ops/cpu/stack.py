"""All layers of a Transformer's encoder or decoder in one kernel call. The reference is the Python modules."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import cast

import torch
from torch import Tensor

from nmt.ops.activation import ACTIVATION_CODES
from nmt.ops.attention import Mask
from nmt.ops.backend import DecoderCaches, Layers, PrepackedBlock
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
        *((name, c_int64) for name in ("layers", "width", "max_width", "is_post_norm", "activation")),
    )


class FusedStack:
    def __init__(
        self, kernels: Kernels, layers: Layers, heads: int, scale: float, post_norm: bool, activation: str
    ) -> None:
        self._kernels, self._layers, self._heads, self._scale = kernels, layers, heads, scale
        blocks = [block for layer in layers for block in layer]
        firsts = [cast(PrepackedLinear, block.first) for block in blocks]
        key_value = cast(PrepackedLinear, blocks[0].second)
        self.head_width, self._key_dtype = firsts[0].outputs // heads, key_value.output_dtype
        self._width, max_width = key_value.inputs, max(layer.outputs for layer in (key_value, *firsts))
        structs = (_Block * len(blocks))(*map(_block_struct, blocks))
        self._stack = _Stack(structs, len(layers), self._width, max_width, post_norm, ACTIVATION_CODES[activation])

    def __call__(self, x: Tensor, self_mask: Mask | SlotMask, caches: DecoderCaches | None = None) -> Tensor:
        """x is [sentences, queries, width]."""
        if x.dtype != torch.float32 or x.size(2) != self._width:
            raise RuntimeError(f"these layers take float32 [..., {self._width}], not {x.dtype} {[*x.shape]}")
        x, rest = x.clone(memory_format=torch.contiguous_format), (None,) * 4
        self_call = self._attention(x, self_mask)
        if caches:
            cross_call = self._attention(x, caches.cross_mask)
            self_kv = self._key_values(caches.self_kv, self_call)
            cross_kv = self._key_values(caches.cross_kv, cross_call)
            write_rows = None if caches.write_rows is None else caches.write_rows.data_ptr()
            rest = self_kv, write_rows, ctypes.byref(cross_call), cross_kv  # type: ignore[assignment]
        if (sin_cos := self_mask.sin_cos) is not None:
            sin_cos = sin_cos.expand(*x.shape[:2], self.head_width).contiguous()
        inputs = x.data_ptr(), None if sin_cos is None else sin_cos.data_ptr()
        self._kernels("run_stack", ctypes.byref(self._stack), *inputs, ctypes.byref(self_call), *rest)
        return x

    def _attention(self, x: Tensor, mask: Mask | SlotMask) -> AttentionCall:
        return AttentionCall((*x.shape[:2], self._heads, self.head_width), self._key_dtype, mask, self._scale)

    def _key_values(self, tensors: Sequence[Tensor], call: AttentionCall) -> ctypes.Array[c_int64]:
        """An array of `KeyValues` in kernels/stack.h. All layers have the same shape, so only the first is checked."""
        stride = call.sentence_stride_of(tensors[0])
        return (c_int64 * (2 * len(self._layers)))(*(field for kv in tensors for field in (kv.data_ptr(), stride)))


def _block_struct(block: PrepackedBlock) -> _Block:
    bias = block.norm[1].data_ptr() if len(block.norm) > 1 else None
    layers = (layer and cast(PrepackedLinear, layer).address for layer in (block.first, block.second, block.output))
    return _Block(block.norm.data_ptr(), bias, block.epsilon, *layers)
