"""Growing the embedding tables of `init` for the tokens that its vocabulary gained."""

import unicodedata

import torch
from torch import Tensor

from nmt.data.tokenizers.tokenizer import Tokenizer, Tokenizers

_INIT_NOISE = 0.5  # times the table's std; fine-tuning barely moves a row, so new rows must start out distinct


def grow_tables(
    tensors: dict[str, Tensor], weights: dict[str, Tensor], before: Tokenizers, after: Tokenizers
) -> dict[str, Tensor]:
    """Return the stored `tensors`, with new rows wherever the model's `weights` have a row for each token."""
    generator, grown = torch.Generator().manual_seed(torch.initial_seed()), dict(tensors)
    for name in [name for name in weights if name in tensors and tensors[name].shape != weights[name].shape]:
        for side in ("source", "target") if "source" in name else ("target", "source"):
            old, new = getattr(before, side), getattr(after, side)
            if (*grown[name].shape[:1], *weights[name].shape[:1]) == (old.vocabulary.size, new.vocabulary.size):
                grown[name] = _grow_table(grown[name].float(), _similar_rows(old, new), generator)
    return grown


def _similar_rows(old: Tokenizer, new: Tokenizer) -> list[int]:
    """For each new piece, the row of its letter without the accent, or else of the token that it was encoded as."""
    ids, pieces = {piece: token for token, piece in old.id_to_token().items()}, new.id_to_token()
    added = [pieces[token] for token in range(old.vocabulary.size, new.vocabulary.size)]
    unknown = [(tokens or [old.vocabulary.pad])[-1] for tokens in old.encode(added)]
    return [ids.get(unicodedata.normalize("NFD", piece)[0], row) for piece, row in zip(added, unknown, strict=True)]


def _grow_table(table: Tensor, similar: list[int], generator: torch.Generator) -> Tensor:
    rows = table[similar]
    if table.dim() > 1:
        rows += _INIT_NOISE * table.std(0) * torch.randn(rows.shape, generator=generator)
    return torch.cat([table, rows])
