"""Searching without a KV cache, for a model whose `advance` would not compute what its `decode` does."""

from functools import cache

import torch
from torch import Tensor

from nmt.data.batch import Batch
from nmt.log import log
from nmt.models.contract import Decoded, Loss, Model
from nmt.models.layers.transformer_layers import are_stock_layers
from nmt.models.overrides import is_overridden_after, is_stock, overrides
from nmt.models.state import Memory
from nmt.models.transformer import Transformer

_PROBE_BEAMS, _PROBE_SOURCE = 2, 6
_PROBE_COUNTS = (1, 1, 1, 260, 1, 1)  # tokens fed at each step; enough to get past a window of local attention
_TOLERANCE = 1e-3  # relative, in fp32


class Uncached(Model):
    """Hides a model's `start` and `advance`, so that each step calls its `decode`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.head = model, model.head

    def encode(self, source: Tensor, mask: Tensor) -> Memory:
        return self.model.encode(source, mask)

    def decode(self, target: Tensor, mask: Tensor, memory: Memory) -> Decoded:
        return self.model.decode(target, mask, memory)

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Loss:
        return self.model(batch, label_smoothing)


def for_search(model: Model) -> Model:
    """Return the model itself, or if its KV cache would bypass an override, an `Uncached` one. It must be in fp32."""
    name = type(model).__name__
    if is_overridden_after(model, "decode", "advance"):
        if not overrides(model, Model, "advance"):
            return model
        _warn_once(
            f"{name} overrides decode but not advance, so it is searched slowly, without a KV cache. Override advance "
            "too, or if decode leaves the hidden states as they are, put `advance = nmt.Transformer.advance` in it."
        )
    elif _has_custom_decoder_layers(model) and not _cache_matches_decode(model):
        _warn_once(f"The decoder layers of {name} depend on positions, so it is searched slowly, without a KV cache.")
    else:
        return model
    return Uncached(model)


def _has_custom_decoder_layers(model: Model) -> bool:
    if not (isinstance(model, Transformer) and type(model).advance is Transformer.advance):
        return False
    others = model.target_embedding, model.target_norm, model.decoder_norm
    return not (are_stock_layers(model.decoder, model.config) and is_stock(*others))


@torch.no_grad()
def _cache_matches_decode(model: Model) -> bool:
    """A cached step feeds only the newest token of each beam, so a convolution or a window goes wrong."""
    weight, shape = next(model.parameters()), (1, _PROBE_BEAMS, sum(_PROBE_COUNTS))
    tokens = torch.randint(4, shape, generator=torch.Generator().manual_seed(0)).to(weight.device)
    was_training, source = model.training, tokens[:, 0, :_PROBE_SOURCE]
    try:
        memory = model.eval().encode(source, torch.ones_like(source, dtype=torch.bool))
        state = model.start(memory, _PROBE_BEAMS)
        cached = torch.cat([model.advance(step, state) for step in tokens.split(_PROBE_COUNTS, dim=2)], dim=2)
        expected = Model.advance(model, tokens, Model.start(model, memory, _PROBE_BEAMS))
    finally:
        model.train(was_training)
    return bool((cached - expected).norm(dim=-1).max() <= _TOLERANCE * expected.norm(dim=-1).max())


@cache  # training prepares the model again at every validation
def _warn_once(message: str) -> None:
    log.warning(message)
