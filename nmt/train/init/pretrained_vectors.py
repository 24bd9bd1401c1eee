"""Initializing a model's embeddings from pretrained word2vec or GloVe vectors."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor, nn

from nmt.data.prepared import PreparedData
from nmt.data.store import Sentences
from nmt.data.tokenizers.vocabulary import token_ids
from nmt.errors import UserError
from nmt.io.lines import input_exists, is_rereadable
from nmt.io.word_vectors import iter_vectors
from nmt.log import log
from nmt.models.config import LSTMConfig, TransformerConfig, UniversalConfig
from nmt.models.contract import Model
from nmt.text.words import split_words
from nmt.train.config import TrainConfig

_WORD_START = "▁"
_MAX_MARKED_FRACTION = 0.02  # if more entries start with _WORD_START, the file holds pieces, not words
_COVERAGE_SAMPLE_TOKENS = 10_000_000


def check_vectors(config: TrainConfig) -> None:
    vectors = config.vectors
    if vectors.files() and config.init:
        raise UserError("init brings its own embeddings; leave out vectors.src and vectors.tgt")
    if not vectors.files() and (vectors.freeze or not vectors.rescale):
        raise UserError("vectors.freeze and vectors.rescale need a file; give vectors.src or vectors.tgt")


def check_vector_files(config: TrainConfig) -> None:
    """Check each file's first vector, so that a mistake is reported before the data is prepared."""
    model = config.model.base
    for path in config.vectors.files().values():
        if input_exists(path) and not is_rereadable(path):
            continue  # a pipe can be read only once
        _, vector = next(iter_vectors(path))
        if isinstance(model, LSTMConfig | TransformerConfig | UniversalConfig):
            _check_width(path, vector, model.embedding_width if isinstance(model, LSTMConfig) else model.width)


@torch.no_grad()
def init_embeddings(model: Model, data: PreparedData, config: TrainConfig) -> dict[str, Tensor]:
    """Return the rows that were set, by parameter name. In a shared table, the source's file takes priority."""
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    sides = {"source": (data.tokenizers.source, data.source), "target": (data.tokenizers.target, data.target)}
    filled: dict[str, set[int]] = {}
    for side, path in config.vectors.files().items():
        (tokenizer, text), table = sides[side], _embedding_table(model, side)
        matched = _match_vectors(path, tokenizer.id_to_token(), table.size(1), data.tokenizers.are_segmented)
        vectors, taken = torch.from_numpy(np.stack(list(matched.values()))), filled.setdefault(names[table], set())
        if config.vectors.rescale:
            vectors = _rescale(vectors, table)
        is_new = torch.tensor([token not in taken for token in matched])
        table[torch.tensor(list(matched))[is_new]] = vectors[is_new]
        taken.update(matched)
        log.info(
            f"{path} has vectors for {len(matched)} of the {len(table)} pieces ({len(matched) / len(table):.1%}), "
            f"which are {_coverage(text, list(matched)):.1%} of the {side} "
            f"tokens.{' They are frozen.' * config.vectors.freeze}"
        )
    return {name: torch.tensor(sorted(rows)) for name, rows in filled.items()}


def _embedding_table(model: Model, side: str) -> Tensor:
    if not isinstance(table := getattr(model, f"{side}_embedding", None), nn.Embedding):
        raise UserError(f"to start from vectors, {type(model).__name__} needs an nn.Embedding named {side}_embedding")
    return table.weight


def _match_vectors(path: str, pieces: dict[int, str], width: int, is_exact: bool) -> dict[int, np.ndarray]:
    """Return vectors by token id. The file is streamed, so it can be of any size."""
    candidates = {token: _candidate_words(piece) for token, piece in pieces.items()}
    needed = {*pieces.values(), *(word for words in candidates.values() for word in words)}
    vectors, marks = dict[str, np.ndarray](), Counter[bool]()
    for word, vector in iter_vectors(path):
        _check_width(path, vector, width)
        if word in needed:
            vectors.setdefault(word, vector)
        marks[word.startswith(_WORD_START)] += 1
    if is_exact or marks[True] > _MAX_MARKED_FRACTION * marks.total():
        candidates = {token: [piece] for token, piece in pieces.items()}
    known = {token: [vectors[word] for word in words if word in vectors] for token, words in candidates.items()}
    if not any(known.values()):
        raise UserError(f"{path} has no vector for any of the model's pieces; check its language, or leave it out")
    return {token: choices[0] for token, choices in known.items() if choices}


def _check_width(path: str, vector: np.ndarray, width: int) -> None:
    if len(vector) != width:
        raise UserError(
            f"{path} has vectors of dimension {len(vector)}, and the model's embeddings have {width}; train them with "
            f"dim={width}, or change model.width (for an LSTM, model.embedding_width)"
        )


def _candidate_words(piece: str) -> list[str]:
    """Return the words that may give a piece its vector, best first. A word-internal piece has none."""
    if not piece.startswith(_WORD_START) and split_words(f"a{piece}")[0] != "a":
        return []
    word = piece.removeprefix(_WORD_START)
    return [word, word.lower()]


def _rescale(vectors: Tensor, table: Tensor) -> Tensor:
    """Center and rescale. Trained vectors share a large mean, and have several times the norm of the model's init."""
    centered = vectors - vectors.mean(0) if (vectors != vectors[0]).any() else vectors
    return centered * (table.square().mean() / centered.square().mean().clamp(min=1e-30)).sqrt()


def _coverage(text: Sentences, tokens: list[int]) -> float:
    sample = token_ids(text.tokens[:: len(text.tokens) // _COVERAGE_SAMPLE_TOKENS + 1].astype(np.int64))
    return float(np.isin(sample[sample != text.vocabulary.eos], tokens).mean())
