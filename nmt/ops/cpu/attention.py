"""The arguments of the attention kernel."""

import ctypes
from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from nmt.ops.attention import Mask
from nmt.ops.cached_attention import SlotMask

HEAD_WIDTH_UNIT = 32  # the kernel takes multiples of it


class AttentionCall(ctypes.Structure):
    """`Attention` in kernels/attention.h. The caller fills in the queries, the keys and the context."""

    _fields_ = (
        *((name, c_int64) for name in ("sentences", "queries", "keys", "heads", "head_width")),
        *((name, c_void_p) for name in ("query", "keys_and_values", "visible", "context")),
        *(
            (name, c_int64)
            for name in ("is_bf16", "sentence_stride", "visible_sentence_stride", "visible_query_stride")
        ),
        ("scale", c_double),
        *((name, c_void_p) for name in ("table", "positions")),
        *((name, c_int64) for name in ("reach", "positions_stride", "keys_per_position")),
        *((name, c_void_p) for name in ("slots", "source_lengths", "backpointers", "fresh")),
        ("capacity", c_int64),
    )

    def __init__(self, shape: tuple[int, ...], key_type: torch.dtype, mask: Mask | SlotMask, scale: float) -> None:
        """`shape` is the queries'."""
        sentences, queries, heads, head_width = shape
        super().__init__(sentences, queries, 0, heads, head_width, is_bf16=key_type == torch.bfloat16, scale=scale)
        self._kept: list[Tensor] = []
        table = self._look_in_slots(mask) if isinstance(mask, SlotMask) else self._look_under(mask)
        if table is not None:
            self.table, self.reach = self._address(table), table.size(1) // 2

    def sentence_stride_of(self, keys_and_values: Tensor) -> int:
        """Refuses keys that this call cannot read."""
        *outer, two, heads, head_width = keys_and_values.shape
        is_alike = (two, heads, head_width, keys_and_values.itemsize == 2) == (
            (2, self.heads, self.head_width, self.is_bf16)
        )
        if self.slots:
            positions, slots, beams = outer
            fits = keys_and_values.is_contiguous() and (slots * beams == self.keys_per_position)
            fits = fits and positions * beams >= self.keys
        else:
            fits = outer[0] == self.sentences and outer[1] >= self.keys and keys_and_values[0].is_contiguous()
        if not (is_alike and fits):
            raise RuntimeError(f"this step cannot have keys of {keys_and_values.dtype} {[*keys_and_values.shape]}")
        return keys_and_values.stride(1 if self.slots else 0)

    def _look_under(self, mask: Mask) -> Tensor | None:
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

    def _look_in_slots(self, mask: SlotMask) -> Tensor | None:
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
        self._kept.append(tensor)
        return tensor.data_ptr()
