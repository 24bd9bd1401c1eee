"""Random ways to cut the same text into a SentencePiece model's pieces: BPE-dropout and unigram sampling.

SentencePiece can do both, but from one seed its generator gives other numbers in each process. These draw from the
same distributions, and take each step in all the words of many sentences at once.

The subword sampling of a whole run: which stored pairs are cut anew, and how strongly.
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
_ALPHA_TIMES_STRENGTH = 0.015  # with it, one strength lengthens text about as much in a unigram model as in BPE


class _Words(NamedTuple):
    """Runs of symbols that no piece reaches out of. A symbol is a character's id, or a token that stays whole."""

    symbols: np.ndarray
    starts: np.ndarray  # [words]
    lengths: np.ndarray
    seeds: np.ndarray
    strengths: np.ndarray


class _PairTable:
    """A dictionary from two numbers to one, which looks up whole arrays."""

    def __init__(self, entries: dict[tuple[int, int], int]) -> None:
        rows = sorted((left << 32 | right, value) for (left, right), value in entries.items())
        self._keys, self._values = np.array([*rows, (np.iinfo(np.int64).max, _NONE)], dtype=np.int64).T.copy()

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        keys = left << 32 | right
        places = np.searchsorted(self._keys, keys)
        return np.where(self._keys[places] == keys, self._values[places], _NONE)


class SubwordSampler(ABC):
    """Works on ids, so the text cannot change. Bytes, unknowns and user-defined symbols stay as they are."""

    def __init__(self, tokenizer: SentencePieceTokenizer) -> None:
        pieces = tokenizer.ordinary_pieces()
        letters = {text: token for token, (text, _) in pieces.items() if len(text) == 1}
        spelt = {
            token: tuple(map(letters.__getitem__, text))
            for token, (text, _) in pieces.items()
            if letters.keys() >= {*text}
        }
        tokens = range(tokenizer.vocabulary.size)
        # Row n spells token n, and the rows after those hold each token whole.
        rows = [spelt.get(token, (token,)) for token in tokens] + [(token,) for token in tokens]
        self._spellings = np.array([symbol for row in rows for symbol in row])
        self._lengths = np.array([len(row) for row in rows])
        self._firsts = self._lengths.cumsum() - self._lengths
        self._neighbours = _PairTable({pair: 0 for row in spelt.values() for pair in pairwise(row)})
        self._scores = np.array([pieces[token][1] if token in pieces else 0.0 for token in tokens])
        self._index({spelling: token for token, spelling in spelt.items()})

    @abstractmethod
    def _index(self, tokens: dict[tuple[int, ...], int]) -> None:
        """Build the tables that `_cut` needs, from each spelling's token."""

    @abstractmethod
    def _cut(self, words: _Words) -> np.ndarray:
        """For each symbol, the token that starts at it, or else _NONE."""

    def __call__(self, sentences: Sentences, seeds: np.ndarray, strengths: np.ndarray, kept: np.ndarray) -> Sentences:
        """Each sentence has a seed, a strength, and a number of leading tokens that are `kept` as they are.

        A word's cut follows from its letters and that seed alone, so what a target copies from its source is cut alike.
        """
        owners = np.repeat(np.arange(len(sentences)), np.diff(sentences.offsets))
        is_kept = (_places(np.diff(sentences.offsets)) < kept[owners]) | (strengths[owners] == 0)
        rows = sentences.tokens + is_kept * sentences.vocabulary.size
        counts = self._lengths[rows]
        symbols = self._spellings[np.repeat(self._firsts[rows], counts) + _places(counts)]
        owners, is_kept = np.repeat(owners, counts), np.repeat(is_kept, counts)
        is_border = (self._neighbours(symbols[:-1], symbols[1:]) == _NONE) | is_kept[:-1] | is_kept[1:]
        starts = np.flatnonzero(np.append(True, is_border))
        lengths = np.diff(starts, append=len(symbols))
        hashes = np.add.reduceat(_scramble((symbols << 32 | _places(lengths)).astype(np.uint64)), starts)
        tokens = self._cut(_Words(symbols, starts, lengths, hashes + seeds[owners[starts]], strengths[owners[starts]]))
        is_token = tokens != _NONE
        offsets = np.searchsorted(owners[is_token], np.arange(len(sentences) + 1))
        return Sentences(tokens[is_token].astype(sentences.tokens.dtype), offsets, sentences.vocabulary)


class _BpeDropout(SubwordSampler):
    """Merges are tried from the best down, and the strength is the chance that one is passed over."""

    def _index(self, tokens: dict[tuple[int, ...], int]) -> None:
        self._by_rank = np.argsort(-self._scores, kind="stable")
        ranks = np.argsort(self._by_rank).tolist()
        self._ranks = _PairTable(
            {
                (tokens[spelling[:cut]], tokens[spelling[cut:]]): ranks[token]
                for spelling, token in tokens.items()
                for cut in range(1, len(spelling))
                if spelling[:cut] in tokens and spelling[cut:] in tokens
            }
        )

    def _cut(self, words: _Words) -> np.ndarray:
        tokens, owners = words.symbols.copy(), np.repeat(np.arange(len(words.starts)), words.lengths)
        ranks = np.full(len(tokens), _NONE)  # of the merge of each token with the next

        def offer(left: np.ndarray, right: np.ndarray) -> None:
            ranks[left] = np.where(owners[left] == owners[right], self._ranks(tokens[left], tokens[right]), _NONE)

        places, step = np.arange(len(tokens)), 0
        following, preceding = places + 1, places - 1  # EOS comes last and never merges, so both stay in bounds
        offer(places[:-1], places[1:])
        while len(places := places[ranks[places] != _NONE]):
            firsts = np.flatnonzero(np.diff(owners[places], prepend=_NONE))
            best = np.minimum.reduceat(ranks[places] << 32 | places, firsts) & 0xFFFFFFFF
            left = best[_uniform(words.seeds[owners[best]], step) >= words.strengths[owners[best]]]
            right = following[left]
            tokens[left], tokens[right] = self._by_rank[ranks[left]], _NONE
            ranks[best] = ranks[right] = _NONE
            following[left] = following[right]
            preceding[following[left]] = left
            offer(left, following[left])
            offer(preceding[left], left)
            is_open = np.zeros(len(tokens), dtype=bool)
            is_open[places] = is_open[preceding[left]] = True
            places, step = np.flatnonzero(is_open), step + 1
        return tokens


class _UnigramSampling(SubwordSampler):
    """Draws from all cuts, each by its probability to the power of alpha, which falls as the strength rises."""

    def _index(self, tokens: dict[tuple[int, ...], int]) -> None:
        # A trie, in which a piece's node is its token.
        nodes, size = dict(tokens), len(self._scores)
        for spelling in tokens:
            for end in range(2, len(spelling)):
                nodes.setdefault(spelling[:end], size + len(nodes))
        self._children = _PairTable({(nodes[path[:-1]], path[-1]): node for path, node in nodes.items() if path[1:]})

    def _cut(self, words: _Words) -> np.ndarray:
        lattice, size = self._lattice(words), len(words.symbols)
        alphas = _ALPHA_TIMES_STRENGTH / np.maximum(words.strengths, 1e-9)
        scores, reach = np.append(self._scores, -np.inf), np.arange(1, len(lattice) + 1)[:, None]
        rest = np.zeros(size + len(reach))  # the log weight of all cuts of a word's rest; 0 where the next word starts

        def weights(places: np.ndarray, owners: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
            """[lengths, places]: those of the cuts that start with each piece, and the log of their scale."""
            logs = scores[lattice[:longest].take(places, axis=1)] * alphas[owners] + rest[places + reach[:longest]]
            top = logs.max(axis=0)
            return np.exp(logs - top), top

        ends, owners = words.starts + words.lengths, np.arange(len(words.starts))
        for back in range(1, words.lengths.max()):
            owners = owners[words.lengths[owners] > back]
            scaled, scale = weights(ends[owners] - back, owners, back)
            rest[ends[owners] - back] = np.log(scaled.sum(axis=0)) + scale

        tokens, places, owners, step = np.full(size, _NONE), words.starts, np.arange(len(words.starts)), 0
        while len(places):
            sums = weights(places, owners, len(lattice))[0].cumsum(axis=0)
            chosen = (sums <= _uniform(words.seeds[owners], step) * sums[-1]).sum(axis=0)
            tokens[places] = lattice[chosen, places]
            places, step = places + chosen + 1, step + 1
            is_open = places < ends[owners]
            places, owners = places[is_open], owners[is_open]
        return tokens

    def _lattice(self, words: _Words) -> np.ndarray:
        """[longest piece, symbols]: the token that has each length and starts at each symbol, or else _NONE."""
        symbols, ends = words.symbols, np.repeat(words.starts + words.lengths, words.lengths)
        by_length, places, nodes = [symbols], np.arange(len(symbols)), symbols
        while (is_open := (nodes != _NONE) & (places + len(by_length) < ends[places])).any():
            places = places[is_open]
            nodes = self._children(nodes[is_open], symbols[places + len(by_length)])
            by_length.append(np.full(len(symbols), _NONE))
            by_length[-1][places] = np.where(nodes < len(self._scores), nodes, _NONE)
        return np.stack(by_length)


def can_sample(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, SentencePieceTokenizer) and tokenizer.algorithm() is not None


def make_subword_sampler(tokenizer: Tokenizer) -> SubwordSampler:
    assert isinstance(tokenizer, SentencePieceTokenizer), "the plan has refused any other"
    return _UnigramSampling(tokenizer) if tokenizer.algorithm() == "unigram" else _BpeDropout(tokenizer)


def _places(lengths: np.ndarray) -> np.ndarray:
    """Counts from 0 in each of several runs."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def _uniform(seeds: np.ndarray, step: int) -> np.ndarray:
    """Each seed's number for this step, in [0, 1)."""
    return (_scramble(seeds + np.uint64(step * 0x9E3779B97F4A7C15 % 2**64)) >> np.uint64(11)) / 2**53


def regularized_corpora(config: DataConfig) -> list[str]:
    return [key for key, corpus in config.corpora().items() if "sample_subwords" in corpus.active_transforms()]


def check_subword_regularization(config: DataConfig, tokenizers: Tokenizers) -> None:
    keys = regularized_corpora(config)
    if keys and not (can_sample(tokenizers.source) and can_sample(tokenizers.target)):
        kind = "a pretrained model's tokenizer" if tokenizers.are_imported else "a model of words or characters"
        raise UserError(
            f"sample_subwords needs a BPE or unigram SentencePiece model, and this run has {kind}; "
            f"take it out of {keys[0]}.transforms"
        )


class SubwordRegularizer:
    def __init__(self, config: DataConfig, data: PreparedData) -> None:
        corpora, rows = config.corpora(), data.corpus_rows()
        source, target = data.tokenizers.source, data.tokenizers.target
        self._corpora = {
            rows[key]: (corpora[key].sampling, SourceTag.from_corpus(corpora[key], source))
            for key in regularized_corpora(config)
        }
        self._source = make_subword_sampler(source)
        self._target = self._source if target is source else make_subword_sampler(target)
        self._max_length = config.max_length

    def __call__(self, chunk: DataShard) -> TokenPairs:
        """The chunk, with both sides of the sampled corpora cut anew. A pair that grows too long stays as it was."""
        count, plain = len(chunk.rows), chunk.pairs
        strengths, kept = np.zeros(count), np.zeros(count, dtype=np.int64)
        for rows, (strength, tag) in self._corpora.items():
            places = chunk.places(rows)
            strengths[places] = strength
            if tag.prefix:
                kept[places] = [len(tag.ids if tag.starts(ids) else ids) for ids in plain.source.lists(places)]
        seeds = np.frombuffer(random.Random(f"subwords {chunk.seed}").randbytes(8 * count), "<u8")
        sampled = TokenPairs(
            self._source(plain.source, seeds, strengths, kept),
            self._target(plain.target, seeds, strengths, np.zeros_like(kept)),
        )
        places = np.arange(count)
        chosen = np.where(sampled.widths(places) - 1 <= self._max_length, places, count + places)
        return TokenPairs(
            Sentences.concatenate([sampled.source, plain.source]).take(chosen),
            Sentences.concatenate([sampled.target, plain.target]).take(chosen),
        )
