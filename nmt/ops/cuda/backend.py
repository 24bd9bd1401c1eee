"""The Triton backends. GEMMs run in cuBLAS, and attention over padded batches in torch's fused kernel."""

import torch
from torch import Tensor

from nmt.io.lazy_tensors import Weight, as_tensor
from nmt.ops.attention import Mask
from nmt.ops.autograd import compute_dtype
from nmt.ops.backend import Backend, Linear
from nmt.ops.cached_attention import SlotMask
from nmt.ops.cuda import attention, layers, loss, search, varlen
from nmt.ops.search import AllowedTokens, Beams
from nmt.ops.varlen import VarlenRanges


class TritonTrainingBackend(Backend):
    """The kernels that have a backward pass."""

    has_varlen_kernel = True

    def attention(self, query: Tensor, kv: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0) -> Tensor:
        if not isinstance(mask.layouts, VarlenRanges):
            return super().attention(query, kv, mask, scale, dropout_rate)
        table = mask.bias.table if mask.bias else None
        return varlen.attention(query, kv, mask.layouts, table, scale, dropout_rate)

    def softmax_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        smoothing: float,
        bias: Tensor | None,
        loss_weights: Tensor | None,
    ) -> Tensor:
        is_fused = torch.is_grad_enabled() and compute_dtype(weight) != torch.float16
        softmax_loss = loss.softmax_loss if is_fused else super().softmax_loss
        return softmax_loss(hidden, weight, labels, smoothing, bias, loss_weights)


class TritonBackend(TritonTrainingBackend):
    """Adds the kernels for decoding."""

    fuses_projections = True

    def prepack(
        self, weight: Weight, bias: Tensor | None, is_cached: bool = False, owns_residual: bool = False
    ) -> Linear | None:
        return layers.FusedLinear(as_tensor(weight), bias, owns_residual)

    def normalize(self, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        return layers.normalize(x, gain, bias, epsilon)

    def self_attention(self, query: Tensor, kv: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        return attention.self_attention(query, kv, cache, mask, scale)

    def cross_attention(self, query: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        return attention.cross_attention(query, cache, mask, scale)

    def top_k(
        self, scores: Tensor, k: int, allowed: AllowedTokens | None = None, are_logits: bool = False
    ) -> tuple[Tensor, Tensor]:
        if allowed:
            allowed.check(scores)
        return search.top_k(scores, k, allowed, are_logits)

    def update_beams(
        self, beams: Beams, slots: Tensor, log_probs: Tensor, tokens: Tensor, eos: int, span: int
    ) -> Tensor:
        return search.update_beams(beams, slots, log_probs, tokens, eos)
