"""The operations that a model asks of a device. `ops/cpu` and `ops/cuda` override them with kernels."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nmt.ops import cached_attention
from nmt.ops.attention import Mask, apply_rope, attention
from nmt.ops.cached_attention import SlotMask
from nmt.ops.cpu.quantization import QuantizedLinear
from nmt.ops.loss import softmax_loss
from nmt.ops.norm import normalize
from nmt.ops.search import AllowedTokens, Beams, top_k, update_beams


class Linear(Protocol):
    """A linear layer with prepacked weights, and its epilogue."""

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor: ...


class PrepackedBlock(NamedTuple):
    norm: Tensor  # [2, width]: a layer norm's gain and bias; or [1, width]: an RMS norm's gain
    epsilon: float
    first: Linear  # query, or expand
    second: Linear | None  # key_value, or gate
    output: Linear


class DecoderCaches(NamedTuple):
    """What a decoder's layers have beyond an encoder's."""

    own: Sequence[Tensor]  # each layer's KV cache
    sources: Sequence[Tensor]  # and its keys and values for the source
    across: Mask | SlotMask
    open_rows: Tensor | None = None  # with a `Mask`: where the new keys go, as in `DecodeState.write_rows`


class Stack(Protocol):
    """All the layers of a Transformer's encoder or decoder, fused."""

    def __call__(self, x: Tensor, within: Mask | SlotMask, caches: DecoderCaches | None = None) -> Tensor: ...


class Backend:
    """The reference, in plain PyTorch. It runs on any device, and is what a model starts with."""

    keeps_weights = True  # else a prepacked layer's own are no longer needed
    fuses_projections = False  # queries, keys and values come from one GEMM
    has_varlen_kernel = False  # else attention in a variable-length batch takes the square of all its tokens

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype  # of the GEMMs

    @property
    def model_dtype(self) -> torch.dtype:
        """The type of all that is not prepacked."""
        return torch.float32 if self.dtype == torch.int8 else self.dtype

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.model_dtype

    def prepack(
        self, weight: Tensor, bias: Tensor | None, is_cached: bool = False, owns_residual: bool = False
    ) -> Linear | None:
        """None leaves the layer as it is. `is_cached` outputs go to a KV cache. An owned residual may be written to."""
        return QuantizedLinear(weight, bias) if self.dtype == torch.int8 else None

    def fuse(
        self, layers: Sequence[Sequence[PrepackedBlock]], heads: int, scale: float, post_norm: bool, activation: str
    ) -> Stack | None:
        return None

    def normalize(self, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        return normalize(x, gain, bias, epsilon)

    def apply_rope(self, x: Tensor, sin_cos: Tensor) -> Tensor:
        return apply_rope(x, sin_cos)

    def attention(
        self, query: Tensor, keys_and_values: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0
    ) -> Tensor:
        return attention(query, keys_and_values, mask, scale, dropout_rate)

    def self_attention(
        self, query: Tensor, keys_and_values: Tensor, cache: Tensor, mask: SlotMask, scale: float
    ) -> Tensor:
        return cached_attention.self_attention(query, keys_and_values, cache, mask, scale)

    def cross_attention(self, query: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        return cached_attention.cross_attention(query, cache, mask, scale)

    def copy_rows(self, target: Tensor, places: Tensor, source: Tensor, origins: Tensor | None = None) -> None:
        """target[places] = source[origins], or all of source. The indices are contiguous, and must be in range."""
        target.index_copy_(0, places, source if origins is None else source.index_select(0, origins))

    def softmax_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        smoothing: float,
        bias: Tensor | None,
        loss_weights: Tensor | None,
    ) -> Tensor:
        return softmax_loss(hidden, weight, labels, smoothing, bias=bias, loss_weights=loss_weights)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """In fp32. It may overwrite the logits."""
        return logits.float().log_softmax(-1)

    def top_k(
        self, scores: Tensor, k: int, allowed: AllowedTokens | None = None, are_logits: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The `k` best of each row of [rows, vocabulary] in fp32, best first, and their tokens.

        Logits give log-probabilities. With those or with `allowed`, the scores may be overwritten. A row that runs out
        of tokens is filled up with -inf, and any token. One that holds NaN gives NaN or -inf.
        """
        scores = self.log_softmax(scores) if are_logits else scores.float()
        return top_k(allowed.apply(scores) if allowed else scores, k)

    def update_beams(
        self, beams: Beams, slots: Tensor, log_probs: Tensor, tokens: Tensor, eos: int, span: int
    ) -> Tensor:
        """Each beam's candidates come best first."""
        return update_beams(beams, slots, log_probs, tokens, eos, span)


REFERENCE = Backend()
