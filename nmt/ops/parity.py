"""A backend that wraps another one, and checks each of its results against the reference."""

import torch
from torch import Tensor

from nmt.io.lazy_tensors import Weight, as_tensor
from nmt.ops.attention import Mask
from nmt.ops.backend import REFERENCE, Backend, Linear
from nmt.ops.cached_attention import SlotMask
from nmt.ops.linear import linear_reference
from nmt.ops.search import AllowedTokens, Beams

# Relative to the largest value. fp32 may run as TF32.
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_SEARCH_TOLERANCE = 1e-4  # a search computes in fp32


class MismatchError(Exception):
    pass


class ParityCheckBackend(Backend):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.dtype)
        self._backend, self._tolerance = backend, _TOLERANCES[backend.dtype]
        self.fuses_projections, self.has_varlen_kernel = backend.fuses_projections, backend.has_varlen_kernel

    def prepack(
        self, weight: Weight, bias: Tensor | None, is_cached: bool = False, owns_residual: bool = False
    ) -> Linear | None:
        if not (layer := self._backend.prepack(weight, bias, is_cached, owns_residual)):
            return None

        def compared(x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
            expected = linear_reference(x, as_tensor(weight), bias, activation, residual)
            return _compare("a linear layer", layer(x, activation, residual), expected, self._tolerance)

        return compared

    def normalize(self, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        actual, expected = (one.normalize(x, gain, bias, epsilon) for one in (self._backend, REFERENCE))
        return _compare("a norm", actual, expected, self._tolerance)

    def attention(self, query: Tensor, kv: Tensor, mask: Mask, scale: float, dropout_rate: float = 0.0) -> Tensor:
        actual = self._backend.attention(query, kv, mask, scale)
        expected = REFERENCE.attention(query.float(), kv, mask, scale)
        return _compare("attention", actual, expected, self._tolerance)

    def self_attention(self, query: Tensor, kv: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        actual = self._backend.self_attention(query, kv, cache, mask, scale)
        slots, is_live = mask.slots, mask.slots.is_live
        _compare("the KV cache", cache[slots.positions, slots.ids][is_live], kv[is_live], 0)
        expected = REFERENCE.self_attention(query.float(), kv, cache, mask, scale)
        _compare("self-attention", actual[is_live], expected[is_live], self._tolerance)
        return actual

    def cross_attention(self, query: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        actual, is_live = self._backend.cross_attention(query, cache, mask, scale), mask.slots.is_live
        expected = REFERENCE.cross_attention(query.float(), cache, mask, scale)
        _compare("cross-attention", actual[is_live], expected[is_live], self._tolerance)
        return actual

    def top_k(
        self, scores: Tensor, k: int, allowed: AllowedTokens | None = None, are_logits: bool = False
    ) -> tuple[Tensor, Tensor]:
        masked = REFERENCE.log_softmax(scores) if are_logits else scores.float().clone()
        masked = (allowed.apply(masked) if allowed else masked).nan_to_num(-torch.inf, neginf=-torch.inf)
        values, tokens = self._backend.top_k(scores, k, allowed, are_logits)
        actual, expected = values.nan_to_num(-torch.inf, neginf=-torch.inf), masked.topk(k).values
        _compare("top-k", actual, expected, _SEARCH_TOLERANCE)
        token_scores = masked.gather(1, tokens).where(expected > -torch.inf, -torch.inf)  # ties may go either way
        _compare("top-k", token_scores, expected, _SEARCH_TOLERANCE)
        return values, tokens

    def update_beams(
        self, beams: Beams, slots: Tensor, log_probs: Tensor, tokens: Tensor, eos: int, span: int
    ) -> Tensor:
        expected, live = Beams(*map(Tensor.clone, beams)), slots[beams.log_probs[slots, 0] > -torch.inf]
        picks = REFERENCE.update_beams(expected, slots, log_probs, tokens, eos, span)
        _compare("the beam update", self._backend.update_beams(beams, slots, log_probs, tokens, eos, span), picks, 0)
        for ours, theirs in zip(_defined_state(beams, live), _defined_state(expected, live), strict=True):
            _compare("the beam update", ours, theirs, _SEARCH_TOLERANCE if ours.is_floating_point() else 0)
        return picks


def _defined_state(beams: Beams, slots: Tensor) -> list[Tensor]:
    """The parts of these slots' state that are defined, with the finished hypotheses sorted."""
    beams, positions = Beams(*(part[slots] for part in beams)), torch.arange(beams.tokens.size(2), device=slots.device)
    scores, order = beams.finished_scores.sort(dim=1, descending=True)
    lengths, log_probs = (
        part.gather(1, order).where(scores > -torch.inf, 0)
        for part in (beams.finished_lengths, beams.finished_log_probs)
    )
    finished = beams.finished_tokens.take_along_dim(order[:, :, None], 1) * (positions < lengths[:, :, None])
    pasts = [part * (positions < beams.lengths[:, None, None]) for part in (beams.tokens, beams.backpointers)]
    counts = [beams.lengths, beams.remaining, beams.awaits_top_eos]
    # Finished hypotheses are compared by their sums, since two that tie may be stored in either order.
    return [*pasts, *counts, beams.last, beams.log_probs, scores, log_probs, lengths.sum(1), finished.sum(1)]


def _compare(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """Return `actual`, or raise if it differs. Any value passes where the reference itself has overflowed."""
    ours, theirs = actual.double(), expected.double()
    largest = theirs.nan_to_num(0, 0, 0).abs().max().clamp(min=1) if theirs.numel() else 0
    is_close = ((ours - theirs).abs() <= tolerance * largest) | (ours == theirs) | ~(theirs < torch.inf)
    if not is_close.all():
        raise MismatchError(f"{name} differs from its reference")
    return actual
