"""The arguments of the attention kernel for inference."""

import ctypes
from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from nmt.ops.attention import Mask
from nmt.ops.cached_attention import SlotMask

HEAD_WIDTH_MULTIPLE = 32  # the kernel needs a head width that is a multiple of this


class AttentionCall(ctypes.Structure):
    """`Attention` in kernels/attention.h. The caller fills in the queries, the keys and the context."""

    _fields_ = (
        *((name, c_int64) for name in ("sentences", "queries", "keys", "heads", "head_width")),
        *((name, c_void_p) for name in ("query", "kv", "visible", "context")),
        ("is_bf16", c_int64),
        *((name, c_int64) for name in ("sentence_stride", "visible_sentence_stride", "visible_query_stride")),
        ("scale", c_double),
        *((name, c_void_p) for name in ("table", "positions")),
        *((name, c_int64) for name in ("max_distance", "positions_stride", "keys_per_position")),
        *((name, c_void_p) for name in ("slots", "source_lengths", "backpointers", "new_kv")),
        ("capacity", c_int64),
    )

    def __init__(self, shape: tuple[int, ...], key_dtype: torch.dtype, mask: Mask | SlotMask, scale: float) -> None:
        """`shape` is the shape of the queries."""
        sentences, queries, heads, head_width = shape
        super().__init__(sentences, queries, 0, heads, head_width, is_bf16=key_dtype == torch.bfloat16, scale=scale)
        self._keep_alive: list[Tensor] = []
        table = self._set_slot_mask(mask) if isinstance(mask, SlotMask) else self._set_dense_mask(mask)
        if table is not None:
            self.table, self.max_distance = self._address(table), table.size(1) // 2

    def sentence_stride_of(self, kv: Tensor) -> int:
        """Return the stride between sentences. Rejects keys and values that do not match this call."""
        *outer, two, heads, head_width = kv.shape
        is_bf16 = kv.itemsize == 2
        has_same_heads = (two, heads, head_width, is_bf16) == (2, self.heads, self.head_width, self.is_bf16)
        if self.slots:
            positions, slots, beams = outer
            fits = kv.is_contiguous() and (slots * beams == self.keys_per_position)
            fits = fits and positions * beams >= self.keys
        else:
            fits = outer[0] == self.sentences and outer[1] >= self.keys and kv[0].is_contiguous()
        if not (has_same_heads and fits):
            raise RuntimeError(f"this step cannot have keys of {kv.dtype} {[*kv.shape]}")
        return kv.stride(1 if self.slots else 0)

    def _set_dense_mask(self, mask: Mask) -> Tensor | None:
        assert mask.visible is not None
        visible = mask.visible.contiguous().expand(self.sentences, self.queries, -1)
        self.visible, self.keys = self._address(visible), visible.size(2)
        self.visible_sentence_stride, self.visible_query_stride, _ = visible.stride()
        if not mask.bias:
            return None
        positions = mask.bias.queries.long().contiguous().expand(self.sentences, self.queries)
        self.positions, self.positions_stride = self._address(positions), positions.stride(0)
        self.keys_per_position = mask.bias.keys_per_position
        return mask.bias.table.float().expand(self.heads, -1).contiguous()

    def _set_slot_mask(self, mask: SlotMask) -> Tensor | None:
        self.slots, self.positions = mask.slots.ids.data_ptr(), mask.slots.positions.data_ptr()
        if mask.backpointers is not None:
            slots, beams, self.capacity = mask.backpointers.shape
            self.backpointers = mask.backpointers.data_ptr()
            self.keys, self.keys_per_position = mask.slots.span * beams, slots * beams
        elif mask.source_lengths is not None:
            self.source_lengths = mask.source_lengths.data_ptr()
            self.keys, self.keys_per_position = mask.slots.source_span, mask.source_lengths.size(0)
        return mask.table

    def _address(self, tensor: Tensor) -> int:
        self._keep_alive.append(tensor)
        return tensor.data_ptr()
