"""GEMMs are cuBLAS's, and attention over whole sentences is torch's. All else in a decoding step is Triton's."""

from torch import Tensor

from nmt.ops.backend import Backend, Linear
from nmt.ops.beams import Beams
from nmt.ops.cached_attention import SlotMask
from nmt.ops.cuda import attention, layers, search
from nmt.ops.topk import Allowed


class TritonBackend(Backend):
    fuses_projections = True

    def prepack(
        self, weight: Tensor, bias: Tensor | None, is_cached: bool = False, owns_residual: bool = False
    ) -> Linear | None:
        return layers.FusedLinear(weight, bias, owns_residual)

    def normalise(self, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        return layers.normalise(x, gain, bias, epsilon)

    def self_attention(
        self, query: Tensor, keys_and_values: Tensor, cache: Tensor, mask: SlotMask, scale: float
    ) -> Tensor:
        return attention.self_attention(query, keys_and_values, cache, mask, scale)

    def cross_attention(self, query: Tensor, cache: Tensor, mask: SlotMask, scale: float) -> Tensor:
        return attention.cross_attention(query, cache, mask, scale)

    def top_k(
        self, scores: Tensor, k: int, allowed: Allowed | None = None, are_logits: bool = False
    ) -> tuple[Tensor, Tensor]:
        if allowed:
            allowed.check(scores)
        return search.top_k(scores, k, allowed, are_logits)

    def update_beams(
        self, beams: Beams, slots: Tensor, log_probs: Tensor, tokens: Tensor, eos: int, span: int
    ) -> Tensor:
        return search.update_beams(beams, slots, log_probs, tokens, eos)
