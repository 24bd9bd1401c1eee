"""Growing the embedding tables of `init` for the tokens that its vocabulary gained."""

import unicodedata

import torch
from torch import Tensor
from torch.nn import functional as F

from nmt.data.tokenizers.segmented import SegmentedTokenizer
from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizer, Tokenizers

_INIT_NOISE = 0.5  # times the table's std; fine-tuning barely moves a row, so new rows must start out distinct


def grow_tables(
    tensors: dict[str, Tensor], weights: dict[str, Tensor], before: Tokenizers, after: Tokenizers
) -> dict[str, Tensor]:
    """Return the stored `tensors`, with new rows wherever the model's `weights` have a row for each token."""
    generator, grown = torch.Generator().manual_seed(torch.initial_seed()), dict(tensors)
    for name in [name for name in weights if name in tensors and tensors[name].shape != weights[name].shape]:
        if name.startswith("source_embedding.factors.") and tensors[name].shape[1:] == weights[name].shape[1:]:
            grown[name] = F.pad(tensors[name], (0, 0, 0, len(weights[name]) - len(tensors[name])))  # new labels
            continue
        for side in ("source", "target") if "source" in name else ("target", "source"):
            old, new = getattr(before, side), getattr(after, side)
            if (*grown[name].shape[:1], *weights[name].shape[:1]) == (old.vocabulary.size, new.vocabulary.size):
                grown[name] = _grow_table(grown[name].float(), _similar_rows(old, new), generator)
    return grown


def _similar_rows(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each new piece, the row of its letter without the accent, or else the rows that it was encoded as."""
    ids, pieces = {piece: token for token, piece in old.id_to_token().items()}, new.id_to_token()
    added = [pieces[token] for token in range(old.vocabulary.size, new.vocabulary.size)]
    if isinstance(old, SegmentedTokenizer):
        return old.encode(added)

    def similar(piece: str) -> list[int]:
        letter = ids.get(unicodedata.normalize("NFD", piece)[0])
        if isinstance(old, SentencePieceTokenizer) and (len(piece) > 1 or letter is None):  # bytes, or shorter pieces
            (tokens,) = old.encode([piece.lstrip("▁")])
            return [token for token in tokens if pieces[token] != "▁" or piece[0] == "▁"]  # a line starts with ▁
        return old.encode([piece])[0][-1:] if letter is None else [letter]

    return [similar(piece) or [old.vocabulary.pad] for piece in added]


def _grow_table(table: Tensor, similar: list[list[int]], generator: torch.Generator) -> Tensor:
    rows = torch.stack([table[tokens].mean(0) for tokens in similar])
    if table.dim() > 1:
        rows += _INIT_NOISE * table.std(0) * torch.randn(rows.shape, generator=generator)
    return torch.cat([table, rows])
