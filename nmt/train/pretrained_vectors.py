"""Starting a model's embeddings from files of vectors."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor, nn

from nmt.data.prepared import PreparedData
from nmt.data.store import Sentences
from nmt.errors import UserError
from nmt.io.lines import input_exists, is_rereadable
from nmt.io.word_vectors import iter_vectors
from nmt.log import log
from nmt.models.config import LSTMConfig, TransformerConfig, UniversalConfig
from nmt.models.contract import Model
from nmt.text.words import split_words
from nmt.train.config import TrainConfig

_WORD_START = "▁"
_MOST_MARKED_WORDS = 0.02  # with a larger share, the file is one of pieces
_TOKENS_FOR_COVERAGE = 10_000_000


def check_vectors(config: TrainConfig) -> None:
    vectors = config.vectors
    if vectors.files() and config.init:
        raise UserError("init brings its own embeddings; leave out vectors.src and vectors.tgt")
    if not vectors.files() and (vectors.freeze or not vectors.rescale):
        raise UserError("vectors.freeze and vectors.rescale need a file; give vectors.src or vectors.tgt")


def check_vector_files(config: TrainConfig) -> None:
    """By each file's first vector, so that a mistake does not wait for the data to be prepared."""
    model = config.model
    for path in config.vectors.files().values():
        if input_exists(path) and not is_rereadable(path):
            continue  # a pipe can be read only once
        _, vector = next(iter_vectors(path))
        if isinstance(model, LSTMConfig | TransformerConfig | UniversalConfig):
            _check_width(path, vector, model.embedding_width if isinstance(model, LSTMConfig) else model.width)


@torch.no_grad()
def init_embeddings(model: Model, data: PreparedData, config: TrainConfig) -> dict[str, Tensor]:
    """Returns the rows that were filled, by parameter name. In a shared table, the source's file comes first."""
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    sides = {"source": (data.tokenizers.source, data.source), "target": (data.tokenizers.target, data.target)}
    filled: dict[str, set[int]] = {}
    for side, path in config.vectors.files().items():
        (tokenizer, text), table = sides[side], _table(model, side)
        found = _match(path, tokenizer.id_to_token(), table.size(1))
        vectors, taken = torch.from_numpy(np.stack(list(found.values()))), filled.setdefault(names[table], set())
        if config.vectors.rescale:
            vectors = _rescaled(vectors, table)
        is_new = torch.tensor([token not in taken for token in found])
        table[torch.tensor(list(found))[is_new]] = vectors[is_new]
        taken.update(found)
        log.info(
            f"{path} has vectors for {len(found)} of the {len(table)} pieces ({len(found) / len(table):.1%}), which "
            f"are {_coverage(text, list(found)):.1%} of the {side} tokens.{' They are frozen.' * config.vectors.freeze}"
        )
    return {name: torch.tensor(sorted(rows)) for name, rows in filled.items()}


def _table(model: Model, side: str) -> Tensor:
    if not isinstance(table := getattr(model, f"{side}_embedding", None), nn.Embedding):
        raise UserError(f"to start from vectors, {type(model).__name__} needs an nn.Embedding named {side}_embedding")
    return table.weight


def _match(path: str, pieces: dict[int, str], width: int) -> dict[int, np.ndarray]:
    """Vectors by token. Only those that may be needed are held, so the file can be of any size."""
    spellings = {token: _as_words(piece) for token, piece in pieces.items()}
    wanted = {*pieces.values(), *(word for words in spellings.values() for word in words)}
    vectors, marks = dict[str, np.ndarray](), Counter[bool]()
    for word, vector in iter_vectors(path):
        _check_width(path, vector, width)
        if word in wanted:
            vectors.setdefault(word, vector)
        marks[word.startswith(_WORD_START)] += 1
    if marks[True] > _MOST_MARKED_WORDS * marks.total():
        spellings = {token: [piece] for token, piece in pieces.items()}
    known = {token: [vectors[word] for word in words if word in vectors] for token, words in spellings.items()}
    if not any(known.values()):
        raise UserError(f"{path} has no vector for any of the model's pieces; check its language, or leave it out")
    return {token: choices[0] for token, choices in known.items() if choices}


def _check_width(path: str, vector: np.ndarray, width: int) -> None:
    if len(vector) != width:
        raise UserError(
            f"{path} has vectors of dimension {len(vector)}, and the model's embeddings have {width}; train them "
            f"with dim={width}, or change model.width (for an LSTM, model.embedding_width)"
        )


def _as_words(piece: str) -> list[str]:
    """The words that a piece may stand for, the best first. One that carries a word on stands for none."""
    if not piece.startswith(_WORD_START) and split_words(f"a{piece}")[0] != "a":
        return []
    word = piece.removeprefix(_WORD_START)
    return [word, word.lower()]


def _rescaled(vectors: Tensor, table: Tensor) -> Tensor:
    """Trained vectors share a large mean, and are several times as long as the model's own first ones."""
    centred = vectors - vectors.mean(0) if (vectors != vectors[0]).any() else vectors
    return centred * (table.square().mean() / centred.square().mean().clamp(min=1e-30)).sqrt()


def _coverage(text: Sentences, tokens: list[int]) -> float:
    sample = text.tokens[:: len(text.tokens) // _TOKENS_FOR_COVERAGE + 1]
    return float(np.isin(sample[sample != text.vocabulary.eos], tokens).mean())
