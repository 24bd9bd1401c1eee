"""Loading a model's weights into one whose vocabulary has been extended."""

import unicodedata
from pathlib import Path

import torch
from torch import Tensor

from nmt.data.tokenizer import Tokenizer, Tokenizers
from nmt.models.contract import Model
from nmt.models.folder import load_spec, loading_weights, read_tensors
from nmt.models.weights import distinct_weights, load_weights

# Of the table's own spread. Fine-tuning moves a row little, so new rows must differ from the start.
_NOISE = 0.5


def start_from(folder: Path, model: Model, tokenizers: Tokenizers) -> None:
    """`tokenizers` are the model's, and may have more pieces than the folder's."""
    spec = load_spec(folder, allow_code=True)  # a spec alone runs no code
    spec.warn_of_changed_code(model)
    tensors, wanted = read_tensors(folder, spec), distinct_weights(model)
    sides = {
        "source": (spec.tokenizers.source, tokenizers.source),
        "target": (spec.tokenizers.target, tokenizers.target),
    }
    generator = torch.Generator().manual_seed(torch.initial_seed())
    for name in [name for name in wanted if name in tensors and tensors[name].shape != wanted[name].shape]:
        for side in ("source", "target") if "source" in name else ("target", "source"):
            old, new = sides[side]
            if (len(tensors[name]), len(wanted[name])) == (old.vocabulary.size, new.vocabulary.size):
                tensors[name] = _grown(tensors[name].float(), _similar_rows(old, new), generator)
    with loading_weights(folder):
        load_weights(model, tensors)


def _similar_rows(old: Tokenizer, new: Tokenizer) -> list[int]:
    """For each new piece, the row of its letter without the accent, or else the row that it was read as until now."""
    ids, pieces = {piece: token for token, piece in old.pieces().items()}, new.pieces()
    added = [pieces[token] for token in range(old.vocabulary.size, new.vocabulary.size)]
    unknown = [(read or [old.vocabulary.pad])[-1] for read in old.encode(added)]
    return [ids.get(unicodedata.normalize("NFD", piece)[0], row) for piece, row in zip(added, unknown, strict=True)]


def _grown(table: Tensor, similar: list[int], generator: torch.Generator) -> Tensor:
    rows = table[similar]
    if table.dim() > 1:
        rows += _NOISE * table.std(0) * torch.randn(rows.shape, generator=generator)
    return torch.cat([table, rows])
