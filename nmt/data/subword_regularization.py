"""Subword regularization (also spelled subword regularisation): BPE-dropout and unigram sampling.

SentencePiece has both, but its generator gives different numbers in each process for the same seed. These samplers
draw from the same distributions, vectorized over all the words of many sentences.
"""

import random
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nmt.data.batch import DataShard, TokenPairs
from nmt.data.config import DataConfig
from nmt.data.prepared import PreparedData
from nmt.data.source_tags import SourceTag
from nmt.data.store import Sentences
from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizer, Tokenizers
from nmt.errors import UserError

_NONE = -1
_ALPHA_TIMES_STRENGTH = 0.015  # so that a strength lengthens text about as much in a unigram model as in BPE


class SubwordRegularizer:
    def __init__(self, config: DataConfig, data: PreparedData) -> None:
        corpora, rows = config.corpora(), data.corpus_rows()
        source, target = data.tokenizers.source, data.tokenizers.target
        tags = {key: SourceTag.from_corpus(corpora[key], source) for key in regularized_corpora(config)}
        self._corpora = {rows[key]: (corpora[key].sampling, tag) for key, tag in tags.items()}
        self._source = make_subword_sampler(source)
        self._target = self._source if target is source else make_subword_sampler(target)
        self._max_length = config.max_length

    def __call__(self, shard: DataShard) -> TokenPairs:
        """Resample both sides of the corpora with sample_subwords. A pair that grows too long stays as it was."""
        count, pairs = len(shard.rows), shard.pairs
        strengths, kept = np.zeros(count), np.zeros(count, dtype=np.int64)
        for rows, (strength, tag) in self._corpora.items():
            indices = shard.corpus_indices(rows)
            strengths[indices] = strength
            if tag.prefix:
                kept[indices] = [len(tag.ids if tag.is_prefix_of(ids) else ids) for ids in pairs.source.lists(indices)]
        seeds = np.frombuffer(random.Random(f"subwords {shard.seed}").randbytes(8 * count), "<u8")
        sampled = TokenPairs(
            self._source(pairs.source, seeds, strengths, kept),
            self._target(pairs.target, seeds, strengths, np.zeros_like(kept)),
        )
        indices = np.arange(count)
        chosen = np.where(sampled.widths(indices) - 1 <= self._max_length, indices, count + indices)
        return TokenPairs(
            Sentences.concatenate([sampled.source, pairs.source]).take(chosen),
            Sentences.concatenate([sampled.target, pairs.target]).take(chosen),
        )


def regularized_corpora(config: DataConfig) -> list[str]:
    return [key for key, corpus in config.corpora().items() if "sample_subwords" in corpus.active_transforms()]


def check_subword_regularization(config: DataConfig, tokenizers: Tokenizers) -> None:
    keys = regularized_corpora(config)
    if keys and not (_can_sample(tokenizers.source) and _can_sample(tokenizers.target)):
        description = "a pretrained model's tokenizer" if tokenizers.are_imported else "a model of words or characters"
        raise UserError(
            f"sample_subwords needs a BPE or unigram SentencePiece model, and this run has {description}; "
            f"remove it from {keys[0]}.transforms"
        )


class _Words(NamedTuple):
    """Runs of symbols that no piece crosses. A symbol is a character's id, or a token that is never split."""

    symbols: np.ndarray
    starts: np.ndarray  # [words]
    lengths: np.ndarray
    seeds: np.ndarray
    strengths: np.ndarray


class _PairTable:
    """A map from pairs of integers to integers, with vectorized lookup."""

    def __init__(self, entries: dict[tuple[int, int], int]) -> None:
        rows = sorted((left << 32 | right, value) for (left, right), value in entries.items())
        self._keys, self._values = np.array([*rows, (np.iinfo(np.int64).max, _NONE)], dtype=np.int64).T.copy()

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        keys = left << 32 | right
        positions = np.searchsorted(self._keys, keys)
        return np.where(self._keys[positions] == keys, self._values[positions], _NONE)


class SubwordSampler(ABC):
    """Resplits token ids, so the text cannot change. Bytes, <unk> and user-defined symbols stay as they are."""

    def __init__(self, tokenizer: SentencePieceTokenizer) -> None:
        pieces = tokenizer.normal_pieces()
        characters = {text: token for token, (text, _) in pieces.items() if len(text) == 1}
        texts = {token: text for token, (text, _) in pieces.items() if characters.keys() >= {*text}}
        decomposed = {token: tuple(map(characters.__getitem__, text)) for token, text in texts.items()}
        tokens = range(tokenizer.vocabulary.size)
        # Row n holds token n's symbols, and row size + n holds token n unsplit.
        rows = [decomposed.get(token, (token,)) for token in tokens] + [(token,) for token in tokens]
        self._symbols = np.array([symbol for row in rows for symbol in row])
        self._lengths = np.array([len(row) for row in rows])
        self._offsets = self._lengths.cumsum() - self._lengths
        self._adjacent = _PairTable({pair: 0 for row in decomposed.values() for pair in pairwise(row)})
        self._scores = np.array([pieces[token][1] if token in pieces else 0.0 for token in tokens])
        self._build_tables({symbols: token for token, symbols in decomposed.items()})

    @abstractmethod
    def _build_tables(self, tokens: dict[tuple[int, ...], int]) -> None:
        """Build what `_sample` needs. `tokens` maps the symbols of each piece to its id."""

    @abstractmethod
    def _sample(self, words: _Words) -> np.ndarray:
        """For each symbol, return the token that starts at it, or _NONE."""

    def __call__(self, sentences: Sentences, seeds: np.ndarray, strengths: np.ndarray, kept: np.ndarray) -> Sentences:
        """Each sentence has a seed, a strength, and a number of leading tokens that are `kept` as they are.

        A word's split depends only on its characters and that seed, so a copied word is split alike on both sides.
        """
        sentence_of = np.repeat(np.arange(len(sentences)), np.diff(sentences.offsets))
        is_kept = (_run_positions(np.diff(sentences.offsets)) < kept[sentence_of]) | (strengths[sentence_of] == 0)
        rows = sentences.tokens + is_kept * sentences.vocabulary.size
        counts = self._lengths[rows]
        symbols = self._symbols[np.repeat(self._offsets[rows], counts) + _run_positions(counts)]
        sentence_of, is_kept = np.repeat(sentence_of, counts), np.repeat(is_kept, counts)
        is_boundary = (self._adjacent(symbols[:-1], symbols[1:]) == _NONE) | is_kept[:-1] | is_kept[1:]
        starts = np.flatnonzero(np.append(True, is_boundary))
        lengths = np.diff(starts, append=len(symbols))
        hashes = np.add.reduceat(_splitmix64((symbols << 32 | _run_positions(lengths)).astype(np.uint64)), starts)
        sentence = sentence_of[starts]
        tokens = self._sample(_Words(symbols, starts, lengths, hashes + seeds[sentence], strengths[sentence]))
        is_token = tokens != _NONE
        offsets = np.searchsorted(sentence_of[is_token], np.arange(len(sentences) + 1))
        return Sentences(tokens[is_token].astype(sentences.tokens.dtype), offsets, sentences.vocabulary)


class _BpeDropout(SubwordSampler):
    """BPE-dropout: merges are tried in rank order, and each is dropped with probability `strength`."""

    def _build_tables(self, tokens: dict[tuple[int, ...], int]) -> None:
        self._by_rank = np.argsort(-self._scores, kind="stable")
        ranks = np.argsort(self._by_rank).tolist()
        self._ranks = _PairTable(
            {
                (tokens[symbols[:split]], tokens[symbols[split:]]): ranks[token]
                for symbols, token in tokens.items()
                for split in range(1, len(symbols))
                if symbols[:split] in tokens and symbols[split:] in tokens
            }
        )

    def _sample(self, words: _Words) -> np.ndarray:
        tokens, word_of = words.symbols.copy(), np.repeat(np.arange(len(words.starts)), words.lengths)
        ranks = np.full(len(tokens), _NONE)  # of the merge of each token with the next

        def rank_merges(left: np.ndarray, right: np.ndarray) -> None:
            ranks[left] = np.where(word_of[left] == word_of[right], self._ranks(tokens[left], tokens[right]), _NONE)

        positions, step = np.arange(len(tokens)), 0
        following, preceding = positions + 1, positions - 1  # EOS comes last and never merges, so both stay in bounds
        rank_merges(positions[:-1], positions[1:])
        while len(positions := positions[ranks[positions] != _NONE]):
            word_starts = np.flatnonzero(np.diff(word_of[positions], prepend=_NONE))
            best = np.minimum.reduceat(ranks[positions] << 32 | positions, word_starts) & 0xFFFFFFFF
            left = best[_uniform(words.seeds[word_of[best]], step) >= words.strengths[word_of[best]]]
            right = following[left]
            tokens[left], tokens[right] = self._by_rank[ranks[left]], _NONE
            ranks[best] = ranks[right] = _NONE
            following[left] = following[right]
            preceding[following[left]] = left
            rank_merges(left, following[left])
            rank_merges(preceding[left], left)
            is_active = np.zeros(len(tokens), dtype=bool)
            is_active[positions] = is_active[preceding[left]] = True
            positions, step = np.flatnonzero(is_active), step + 1
        return tokens


class _UnigramSampling(SubwordSampler):
    """Unigram sampling: draws a split in proportion to its probability ** alpha. A higher strength lowers alpha."""

    def _build_tables(self, tokens: dict[tuple[int, ...], int]) -> None:
        # A trie, in which a piece's node is its token.
        nodes, size = dict(tokens), len(self._scores)
        for symbols in tokens:
            for end in range(2, len(symbols)):
                nodes.setdefault(symbols[:end], size + len(nodes))
        self._children = _PairTable({(nodes[path[:-1]], path[-1]): node for path, node in nodes.items() if path[1:]})

    def _sample(self, words: _Words) -> np.ndarray:
        lattice, size = self._lattice(words), len(words.symbols)
        alphas = _ALPHA_TIMES_STRENGTH / np.maximum(words.strengths, 1e-9)
        scores, reach = np.append(self._scores, -np.inf), np.arange(1, len(lattice) + 1)[:, None]
        rest = np.zeros(size + len(reach))  # log weight of all splits of a word's suffix; 0 at the next word

        def weights(positions: np.ndarray, word: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
            """The weights [lengths, positions] of the splits that start with each piece, and their log scale."""
            logs = scores[lattice[:longest].take(positions, axis=1)] * alphas[word] + rest[positions + reach[:longest]]
            top = logs.max(axis=0)
            return np.exp(logs - top), top

        ends, word = words.starts + words.lengths, np.arange(len(words.starts))
        for back in range(1, words.lengths.max()):
            word = word[words.lengths[word] > back]
            scaled, scale = weights(ends[word] - back, word, back)
            rest[ends[word] - back] = np.log(scaled.sum(axis=0)) + scale

        tokens, positions, word, step = np.full(size, _NONE), words.starts, np.arange(len(words.starts)), 0
        while len(positions):
            sums = weights(positions, word, len(lattice))[0].cumsum(axis=0)
            chosen = (sums <= _uniform(words.seeds[word], step) * sums[-1]).sum(axis=0)
            tokens[positions] = lattice[chosen, positions]
            positions, step = positions + chosen + 1, step + 1
            is_active = positions < ends[word]
            positions, word = positions[is_active], word[is_active]
        return tokens

    def _lattice(self, words: _Words) -> np.ndarray:
        """[longest piece, symbols]: the token that has each length and starts at each symbol, or else _NONE."""
        symbols, ends = words.symbols, np.repeat(words.starts + words.lengths, words.lengths)
        by_length, positions, nodes = [symbols], np.arange(len(symbols)), symbols
        while (is_active := (nodes != _NONE) & (positions + len(by_length) < ends[positions])).any():
            positions = positions[is_active]
            nodes = self._children(nodes[is_active], symbols[positions + len(by_length)])
            by_length.append(np.full(len(symbols), _NONE))
            by_length[-1][positions] = np.where(nodes < len(self._scores), nodes, _NONE)
        return np.stack(by_length)


def make_subword_sampler(tokenizer: Tokenizer) -> SubwordSampler:
    assert isinstance(tokenizer, SentencePieceTokenizer), "check_subword_regularization rejects any other"
    return _UnigramSampling(tokenizer) if tokenizer.algorithm() == "unigram" else _BpeDropout(tokenizer)


def _can_sample(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, SentencePieceTokenizer) and tokenizer.algorithm() is not None


def _run_positions(lengths: np.ndarray) -> np.ndarray:
    """The concatenated aranges: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def _splitmix64(values: np.ndarray) -> np.ndarray:
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def _uniform(seeds: np.ndarray, step: int) -> np.ndarray:
    """A number in [0, 1) for each seed at this step."""
    return (_splitmix64(seeds + np.uint64(step * 0x9E3779B97F4A7C15 % 2**64)) >> np.uint64(11)) / 2**53
