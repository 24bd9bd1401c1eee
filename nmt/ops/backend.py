"""The backend interface, with its reference implementation. `cpu` and `cuda` override it with kernels."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nmt.io.lazy_tensors import Weight, as_tensor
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


Layers = Sequence[Sequence[PrepackedBlock]]  # each layer's blocks, in order


class DecoderCaches(NamedTuple):
    """The inputs that a fused decoder needs and an encoder does not."""

    self_kv: Sequence[Tensor]  # each layer's KV cache
    cross_kv: Sequence[Tensor]  # each layer's keys and values of the source
    cross_mask: Mask | SlotMask
    write_rows: Tensor | None = None  # with a `Mask`: where the new keys go, as in `DecodeState.write_rows`


class Stack(Protocol):
    """All the layers of a Transformer's encoder or decoder, fused."""

    def __call__(self, x: Tensor, self_mask: Mask | SlotMask, caches: DecoderCaches | None = None) -> Tensor: ...


class Backend:
    """The reference, in plain PyTorch. It runs on any device, and is what a model starts with."""

    keeps_weights = True  # if false, a layer's original weight can be freed once it is prepacked
    fuses_projections = False  # queries, keys and values come from one GEMM
    has_varlen_kernel = False  # if false, varlen attention is quadratic in the whole batch's token count

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype  # of the GEMMs

    @property
    def model_dtype(self) -> torch.dtype:
        """The dtype of everything that is not prepacked."""
        return torch.float32 if self.dtype == torch.int8 else self.dtype

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.model_dtype

    def prepack(
        self, weight: Weight, bias: Tensor | None, is_cached: bool = False, owns_residual: bool = False
    ) -> Linear | None:
        """Prepack a linear layer's weights for inference, or return None to leave the layer as it is.

        `is_cached` means that its output goes to a KV cache, and `owns_residual` that it may overwrite the residual.
        """
        return QuantizedLinear(as_tensor(weight), bias) if self.dtype == torch.int8 else None

    def fuse(self, layers: Layers, heads: int, scale: float, post_norm: bool, activation: str) -> Stack | None:
        """Fuse an encoder or a decoder into one kernel call, or return None to run its modules."""
        return None

    def normalize(self, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        return normalize(x, gain, bias, epsilon)

    def apply_rope(self, x: Tensor, sin_cos: Tensor) -> Tensor:
        return apply_rope(x, sin_cos)

    def attention(self, query: Tensor, kv: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0) -> Tensor:
        return attention(query, kv, mask, scale, dropout_rate)

    def self_attention(self, query: Tensor, kv: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        return cached_attention.self_attention(query, kv, cache, mask, scale)

    def cross_attention(self, query: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        return cached_attention.cross_attention(query, cache, mask, scale)

    def copy_rows(self, target: Tensor, rows: Tensor, source: Tensor, source_rows: Tensor | None = None) -> None:
        """target[rows] = source[source_rows], or the whole source. The indices must be contiguous and in range."""
        target.index_copy_(0, rows, source if source_rows is None else source.index_select(0, source_rows))

    def softmax_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        smoothing: float,
        bias: Tensor | None,
        loss_weights: Tensor | None,
    ) -> Tensor:
        return softmax_loss(hidden, weight, labels, smoothing, bias, loss_weights)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """The result is fp32. It may overwrite the logits."""
        return logits.float().log_softmax(-1)

    def top_k(
        self, scores: Tensor, k: int, allowed: AllowedTokens | None = None, are_logits: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the `k` best scores of each row of [rows, vocabulary], in fp32 and best first, and their tokens.

        With `are_logits` the results are log-probabilities. With that or `allowed`, the scores may be overwritten. A
        row with too few allowed tokens is padded with -inf and arbitrary tokens. A row with NaN gives NaN or -inf.
        """
        scores = self.log_softmax(scores) if are_logits else scores.float()
        return top_k(allowed.apply(scores) if allowed else scores, k)

    def update_beams(
        self, beams: Beams, slots: Tensor, log_probs: Tensor, tokens: Tensor, eos: int, span: int
    ) -> Tensor:
        """Each beam's candidates must be sorted, best first."""
        return update_beams(beams, slots, log_probs, tokens, eos, span)


REFERENCE = Backend()
