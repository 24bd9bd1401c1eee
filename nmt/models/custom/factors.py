"""Checking that a user's model reads the source factors."""

import torch

from nmt.data.tokenizers.vocabulary import TOKEN_BITS, Vocabulary
from nmt.errors import UserError
from nmt.models.contract import Model
from nmt.models.layers.embeddings import FactoredEmbedding

_PROBE_SHAPE = (2, 4)


@torch.no_grad()
def check_reads_factors(model: Model, source: Vocabulary) -> None:
    """Encode a labeled source, and see whether the labels reach their embedding. This leaves a hook on the model."""
    name, seen = type(model).__name__, []
    if not isinstance(table := getattr(model, "source_embedding", None), FactoredEmbedding):
        raise UserError(f"{name} cannot take source factors; subclass nmt.Transformer, and keep its source_embedding")
    table.register_forward_pre_hook(lambda _, inputs: seen.append(bool((inputs[0] >> TOKEN_BITS).any())))
    ids = torch.full(_PROBE_SHAPE, source.eos + (1 << TOKEN_BITS))
    try:
        model.eval().encode(ids, torch.ones_like(ids, dtype=torch.bool))
    except IndexError:
        raise UserError(
            f"{name}.encode looks up its source, which has the factors' labels too; use the plain ids in the "
            "Memory.source that super().encode returns"
        ) from None
    if not any(seen):
        raise UserError(f"{name}.encode drops the source factors; pass its source on to super().encode")
