"""The CPU backend. Kernels take raw pointers, so each method checks its inputs, or falls back to the reference."""

import ctypes

import torch
from torch import Tensor

from nmt.io.lazy_tensors import Weight
from nmt.ops.attention import Mask, rope_in_kernel
from nmt.ops.backend import Backend, Layers, Linear, Stack
from nmt.ops.cached_attention import SlotMask
from nmt.ops.cpu.attention import HEAD_WIDTH_MULTIPLE, AttentionCall
from nmt.ops.cpu.linear import PrepackedLinear
from nmt.ops.cpu.native import Kernels
from nmt.ops.cpu.stack import FusedStack
from nmt.ops.norm import normalize_in_kernel
from nmt.ops.search import AllowedTokens, Beams

_KERNEL_TYPES = (torch.float32, torch.bfloat16)
MAX_K = 128  # the kernel sorts by insertion


class CpuBackend(Backend):
    def __init__(self, kernels: Kernels, dtype: torch.dtype = torch.float32, prepacks_bf16: bool = True) -> None:
        super().__init__(dtype)
        self.kernels = kernels
        prepacks_floats = kernels.decodes_in(dtype) and (prepacks_bf16 or dtype == torch.float32)
        self._prepacks = dtype == torch.int8 or prepacks_floats
        self.keeps_weights = not self._prepacks

    @property
    def model_dtype(self) -> torch.dtype:
        return torch.float32 if self._prepacks else self.dtype

    @property
    def cache_dtype(self) -> torch.dtype:
        """Next to int8's rounding error, a bf16 KV cache loses nothing, and each step reads half as much."""
        return torch.bfloat16 if self.dtype == torch.int8 else self.dtype

    def prepack(
        self, weight: Weight, bias: Tensor | None, is_cached: bool = False, owns_residual: bool = False
    ) -> Linear | None:
        outputs_bf16 = is_cached and self.cache_dtype == torch.bfloat16
        return PrepackedLinear(self.kernels, weight, bias, self.dtype, outputs_bf16) if self._prepacks else None

    def fuse(self, layers: Layers, heads: int, scale: float, post_norm: bool, activation: str) -> Stack | None:
        stack = FusedStack(self.kernels, layers, heads, scale, post_norm, activation)
        return None if stack.head_width % HEAD_WIDTH_MULTIPLE else stack

    def normalize(self, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        if bias is not None or not (x.dtype == gain.dtype == torch.float32):  # torch's layer norm is one pass already
            return super().normalize(x, gain, bias, epsilon)
        return normalize_in_kernel(self.kernels, x.contiguous(), gain.contiguous(), None, epsilon, x.dtype)

    def apply_rope(self, x: Tensor, sin_cos: Tensor) -> Tensor:
        return rope_in_kernel(self.kernels, x, sin_cos) if x.dtype in _KERNEL_TYPES else super().apply_rope(x, sin_cos)

    def attention(self, query: Tensor, kv: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0) -> Tensor:
        if mask.visible is None or dropout_rate or not _kernel_supports(kv[0]):
            return super().attention(query, kv, mask, scale, dropout_rate)
        return self._attend(query, kv, mask, scale)

    def self_attention(self, query: Tensor, kv: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        if not _kernel_supports(cache):
            return super().self_attention(query, kv, cache, mask, scale)
        return self._attend(query, cache, mask, scale, kv.to(cache.dtype).contiguous())

    def cross_attention(self, query: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        if not _kernel_supports(cache):
            return super().cross_attention(query, cache, mask, scale)
        return self._attend(query, cache, mask, scale)

    def _attend(
        self, query: Tensor, kv: Tensor, mask: Mask | SlotMask, scale: float, new_kv: Tensor | None = None
    ) -> Tensor:
        floats, call = query.float().contiguous(), AttentionCall(query.shape, kv.dtype, mask, scale)
        context = torch.empty_like(floats)
        call.query, call.kv, call.context = floats.data_ptr(), kv.data_ptr(), context.data_ptr()
        call.sentence_stride = call.sentence_stride_of(kv)
        call.new_kv = None if new_kv is None else new_kv.data_ptr()
        self.kernels("attention", ctypes.byref(call))
        return context.to(query.dtype)

    def copy_rows(self, target: Tensor, rows: Tensor, source: Tensor, source_rows: Tensor | None = None) -> None:
        """On a CPU, `index_copy_` copies one element at a time."""
        count, item_size = rows.size(0), target.element_size()
        is_compatible = source.dtype == target.dtype and source.shape[1:] == target.shape[1:]
        has_every_row = (source if source_rows is None else source_rows).size(0) == count
        if not (is_compatible and has_every_row and _has_contiguous_rows(target) and _has_contiguous_rows(source)):
            super().copy_rows(target, rows, source, source_rows)
            return
        write = target.data_ptr(), target.stride(0) * item_size, rows.data_ptr()
        read = source.data_ptr(), source.stride(0) * item_size, None if source_rows is None else source_rows.data_ptr()
        self.kernels("copy_rows", *write, *read, count, target.shape[1:].numel() * item_size)

    def log_softmax(self, logits: Tensor) -> Tensor:
        scores = logits.float().contiguous()
        self.kernels("log_softmax", scores.data_ptr(), scores.shape[:-1].numel(), scores.size(-1))
        return scores

    def top_k(
        self, scores: Tensor, k: int, allowed: AllowedTokens | None = None, are_logits: bool = False
    ) -> tuple[Tensor, Tensor]:
        rows, size = scores.shape
        if not 0 < k <= min(size, MAX_K):
            return super().top_k(scores, k, allowed, are_logits)
        scores, rules = scores.float().contiguous(), (None, None, 0)
        if allowed:
            allowed.check(scores)
            forced = allowed.forced.contiguous()
            rules = forced.data_ptr(), allowed.is_suppressed.data_ptr(), allowed.eos  # type: ignore[assignment]
        values, tokens = scores.new_empty(rows, k), scores.new_empty(rows, k, dtype=torch.long)
        no_shortlist, outputs = (None, None, 1), (values.data_ptr(), tokens.data_ptr())
        self.kernels("top_k", scores.data_ptr(), rows, size, k, are_logits, *rules, *no_shortlist, *outputs)
        return values, tokens

    def update_beams(
        self, beams: Beams, slots: Tensor, log_probs: Tensor, tokens: Tensor, eos: int, span: int
    ) -> Tensor:
        (rows, width, count), log_probs, tokens = tokens.shape, log_probs.float().contiguous(), tokens.contiguous()
        state, picks = (ctypes.c_void_p * len(beams))(*map(Tensor.data_ptr, beams)), tokens.new_empty(rows, width)
        sizes, candidates = (rows, width, count, beams.tokens.size(2)), (log_probs.data_ptr(), tokens.data_ptr())
        self.kernels("update_beams", state, slots.data_ptr(), *sizes, *candidates, eos, picks.data_ptr())
        return picks


def _kernel_supports(kv: Tensor) -> bool:
    has_layout = kv.size(-1) % HEAD_WIDTH_MULTIPLE == 0 and kv.is_contiguous()
    return has_layout and kv.dtype in _KERNEL_TYPES


def _has_contiguous_rows(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or (tensor.stride(0) > 0 and tensor[0].is_contiguous())
