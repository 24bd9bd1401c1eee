"""A Transformer's layers in one call of a kernel. The reference is the modules that they were packed from."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nmt.ops.activation import ACTIVATION_CODES
from nmt.ops.attention import AttentionCall, Mask
from nmt.ops.native import Kernels
from nmt.ops.packed import PackedLinear


class PackedBlock(NamedTuple):
    norm: Tensor  # [2, width]: a layer norm's gain and bias; or [1, width]: an RMS norm's gain
    epsilon: float
    first: PackedLinear  # query, or expand
    second: PackedLinear | None  # key_value, or gate
    output: PackedLinear


class Step(NamedTuple):
    """What a decoder has beyond an encoder. Keys and values are [sentences, keys, 2, heads, head width], by layer."""

    histories: Sequence[Tensor]
    slots: Tensor  # [sentences * queries]: where the new keys go, in a history with its first two dimensions as one
    sources: Sequence[Tensor]
    across: Mask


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


class PackedStack:
    def __init__(
        self,
        kernels: Kernels,
        layers: Sequence[Sequence[PackedBlock]],
        heads: int,
        scale: float,
        post_norm: bool,
        activation: str,
    ) -> None:
        self._kernels, self._scale, self._style = kernels, scale, (heads, scale, post_norm, activation)
        self._layers = _with_own_norms(layers)
        blocks = [block for layer in self._layers for block in layer]
        query, key_value = blocks[0].first, blocks[0].second
        assert key_value
        self.key_shape, self.key_type = (2, heads, query.outputs // heads), key_value.output_type
        self._width, widest = query.inputs, max(key_value.outputs, *(block.first.outputs for block in blocks))
        mirrored = (_Block * len(blocks))(*map(_mirror, blocks))
        self._stack = _Stack(mirrored, len(layers), self._width, widest, post_norm, ACTIVATION_CODES[activation])

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedStack, (self._kernels, _with_own_norms(self._layers), *self._style)

    def __call__(self, x: Tensor, within: Mask, step: Step | None = None) -> Tensor:
        """x is [sentences, queries, width]."""
        if x.dtype != torch.float32 or x.size(2) != self._width:
            raise RuntimeError(f"these layers take float32 [..., {self._width}], not {x.dtype} {[*x.shape]}")
        x, rest = x.clone(memory_format=torch.contiguous_format), (None,) * 4
        inner = self._attention(x, within)
        if step:
            outer = self._attention(x, step.across)
            histories, sources = self._keys(step.histories, inner), self._keys(step.sources, outer)
            rest = histories, step.slots.data_ptr(), ctypes.byref(outer), sources  # type: ignore[assignment]
        waves = None if within.waves is None else within.waves.expand(*x.shape[:2], self.key_shape[2]).contiguous()
        inputs = x.data_ptr(), None if waves is None else waves.data_ptr()
        self._kernels("run_stack", ctypes.byref(self._stack), *inputs, ctypes.byref(inner), *rest)
        return x

    def _attention(self, x: Tensor, mask: Mask) -> AttentionCall:
        return AttentionCall((*x.shape[:2], *self.key_shape[1:]), self.key_type, mask, self._scale)

    def _keys(self, tensors: Sequence[Tensor], call: AttentionCall) -> ctypes.Array[c_int64]:
        """An array of `Keys` in kernels/stack.h."""
        numbers: list[int] = []
        for tensor in tensors:
            sentences, keys, *shape = tensor.shape
            is_alike = (sentences, tuple(shape), tensor.dtype) == (call.sentences, self.key_shape, self.key_type)
            if not (is_alike and keys >= call.keys and tensor.is_contiguous()):
                raise RuntimeError(f"these layers cannot have made keys of {tensor.dtype} {[*tensor.shape]}")
            numbers += tensor.data_ptr(), tensor.stride(0)
        return (c_int64 * (2 * len(self._layers)))(*numbers)


def _with_own_norms(layers: Sequence[Sequence[PackedBlock]]) -> list[list[PackedBlock]]:
    """The kernel holds their addresses, and sending a tensor to another process moves its memory."""
    return [[block._replace(norm=block.norm.clone()) for block in layer] for layer in layers]


def _mirror(block: PackedBlock) -> _Block:
    bias = block.norm[1].data_ptr() if len(block.norm) > 1 else None
    layers = (layer and layer.address for layer in (block.first, block.second, block.output))
    return _Block(block.norm.data_ptr(), bias, block.epsilon, *layers)
