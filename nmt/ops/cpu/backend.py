"""A kernel takes addresses and sizes, so each method checks types and layouts, and else leaves it to the reference."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from nmt.ops.attention import Mask, rotate_in_kernel
from nmt.ops.backend import Backend, Linear, PrepackedBlock, Stack
from nmt.ops.cached_attention import SlotMask
from nmt.ops.cpu.attention import HEAD_WIDTH_UNIT, AttentionCall
from nmt.ops.cpu.linear import PrepackedLinear
from nmt.ops.cpu.native import Kernels
from nmt.ops.cpu.stack import FusedStack
from nmt.ops.norm import normalize_in_kernel
from nmt.ops.search import AllowedTokens, Beams

_KERNEL_TYPES = (torch.float32, torch.bfloat16)
_LARGEST_K = 128  # the kernel sorts by insertion


class CpuBackend(Backend):
    keeps_weights = False

    def __init__(self, kernels: Kernels, dtype: torch.dtype = torch.float32, packs_bf16: bool = True) -> None:
        super().__init__(dtype)
        self.kernels = kernels
        self._packs = dtype == torch.int8 or (kernels.decodes_in(dtype) and (packs_bf16 or dtype == torch.float32))

    @property
    def model_dtype(self) -> torch.dtype:
        return torch.float32 if self._packs else self.dtype

    @property
    def cache_dtype(self) -> torch.dtype:
        """Beside int8's rounding, keys and values lose nothing in bf16, and each step reads half as much."""
        return torch.bfloat16 if self.dtype == torch.int8 else self.dtype

    def prepack(
        self, weight: Tensor, bias: Tensor | None, is_cached: bool = False, owns_residual: bool = False
    ) -> Linear | None:
        gives_bf16 = is_cached and self.cache_dtype == torch.bfloat16
        return PrepackedLinear(self.kernels, weight, bias, self.dtype, gives_bf16) if self._packs else None

    def fuse(
        self, layers: Sequence[Sequence[PrepackedBlock]], heads: int, scale: float, post_norm: bool, activation: str
    ) -> Stack | None:
        stack = FusedStack(self.kernels, layers, heads, scale, post_norm, activation)
        return None if stack.head_width % HEAD_WIDTH_UNIT else stack

    def normalize(self, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        if bias is not None or not (x.dtype == gain.dtype == torch.float32):  # torch's layer norm is one pass already
            return super().normalize(x, gain, bias, epsilon)
        return normalize_in_kernel(self.kernels, x.contiguous(), gain.contiguous(), None, epsilon, x.dtype)

    def apply_rope(self, x: Tensor, sin_cos: Tensor) -> Tensor:
        return (
            rotate_in_kernel(self.kernels, x, sin_cos) if x.dtype in _KERNEL_TYPES else super().apply_rope(x, sin_cos)
        )

    def attention(
        self, query: Tensor, keys_and_values: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0
    ) -> Tensor:
        if mask.visible is None or dropout_rate or not _suits_attention(keys_and_values[0]):
            return super().attention(query, keys_and_values, mask, scale, dropout_rate)
        return self._attend(query, keys_and_values, mask, scale)

    def self_attention(
        self, query: Tensor, keys_and_values: Tensor, cache: Tensor, mask: SlotMask, scale: float
    ) -> Tensor:
        if not _suits_attention(cache):
            return super().self_attention(query, keys_and_values, cache, mask, scale)
        return self._attend(query, cache, mask, scale, keys_and_values.to(cache.dtype).contiguous())

    def cross_attention(self, query: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        if not _suits_attention(cache):
            return super().cross_attention(query, cache, mask, scale)
        return self._attend(query, cache, mask, scale)

    def _attend(
        self, query: Tensor, keys_and_values: Tensor, mask: Mask | SlotMask, scale: float, fresh: Tensor | None = None
    ) -> Tensor:
        floats, call = query.float().contiguous(), AttentionCall(query.shape, keys_and_values.dtype, mask, scale)
        context = torch.empty_like(floats)
        call.query, call.context = floats.data_ptr(), context.data_ptr()
        call.keys_and_values = keys_and_values.data_ptr()
        call.sentence_stride = call.sentence_stride_of(keys_and_values)
        call.fresh = None if fresh is None else fresh.data_ptr()
        self.kernels("attention", ctypes.byref(call))
        return context.to(query.dtype)

    def copy_rows(self, target: Tensor, places: Tensor, source: Tensor, origins: Tensor | None = None) -> None:
        """On a CPU, `index_copy_` moves one number at a time."""
        rows, unit = places.size(0), target.element_size()
        is_alike = source.dtype == target.dtype and source.shape[1:] == target.shape[1:]
        has_every_row = (source if origins is None else origins).size(0) == rows
        if not (is_alike and has_every_row and _has_whole_rows(target) and _has_whole_rows(source)):
            super().copy_rows(target, places, source, origins)
            return
        self.kernels(
            "copy_rows",
            *(target.data_ptr(), target.stride(0) * unit, places.data_ptr()),
            *(source.data_ptr(), source.stride(0) * unit, None if origins is None else origins.data_ptr()),
            *(rows, target.shape[1:].numel() * unit),
        )

    def log_softmax(self, logits: Tensor) -> Tensor:
        scores = logits.float().contiguous()
        self.kernels("log_softmax", scores.data_ptr(), scores.shape[:-1].numel(), scores.size(-1))
        return scores

    def top_k(
        self, scores: Tensor, k: int, allowed: AllowedTokens | None = None, are_logits: bool = False
    ) -> tuple[Tensor, Tensor]:
        rows, size = scores.shape
        if not 0 < k <= min(size, _LARGEST_K):
            return super().top_k(scores, k, allowed, are_logits)
        scores, rules = scores.float().contiguous(), (None, None, 0)
        if allowed:
            allowed.check(scores)
            forced = allowed.forced.contiguous()
            rules = forced.data_ptr(), allowed.is_suppressed.data_ptr(), allowed.eos  # type: ignore[assignment]
        values, tokens = scores.new_empty(rows, k), scores.new_empty(rows, k, dtype=torch.long)
        self.kernels(
            "top_k", scores.data_ptr(), rows, size, k, are_logits, *rules, values.data_ptr(), tokens.data_ptr()
        )
        return values, tokens

    def update_beams(
        self, beams: Beams, slots: Tensor, log_probs: Tensor, tokens: Tensor, eos: int, span: int
    ) -> Tensor:
        (rows, width, count), log_probs, tokens = tokens.shape, log_probs.float().contiguous(), tokens.contiguous()
        state, picks = (ctypes.c_void_p * len(beams))(*map(Tensor.data_ptr, beams)), tokens.new_empty(rows, width)
        sizes, candidates = (rows, width, count, beams.tokens.size(2)), (log_probs.data_ptr(), tokens.data_ptr())
        self.kernels("update_beams", state, slots.data_ptr(), *sizes, *candidates, eos, picks.data_ptr())
        return picks


def _suits_attention(keys_and_values: Tensor) -> bool:
    is_whole = keys_and_values.size(-1) % HEAD_WIDTH_UNIT == 0 and keys_and_values.is_contiguous()
    return is_whole and keys_and_values.dtype in _KERNEL_TYPES


def _has_whole_rows(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or (tensor.stride(0) > 0 and tensor[0].is_contiguous())
