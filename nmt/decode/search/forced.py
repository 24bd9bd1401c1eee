"""Forced decoding: the log-probabilities of given outputs, through the same model calls that a search makes.

Adjacent segments may have one source, as in an n-best list, or a correction with and without each of its edits. Their
targets then form a prefix tree, so that the source is encoded once, and a shared prefix is decoded once.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch

from nmt.data.store import Sentences
from nmt.decode.replica import Replica
from nmt.decode.request import Candidate, Results, Segment
from nmt.models.state import TreeState

_TOKENS_PER_PASS = {"cpu": 256, "cuda": 4096}  # each token needs a row of logits
_NODES_PER_PASS = {"cpu": 96, "cuda": 4096}  # on a CPU, more would add padding and no speed
_MAX_TREE_TOKENS = 1024  # of its padded targets, since its attention mask is quadratic in them


def forced_decode(replica: Replica, segments: Sequence[Segment]) -> Results:
    groups = list(_group_by_source(segments))
    if replica.supports_trees and len(groups) < len(segments):
        scored = _score_trees(replica, [_PrefixTree(group, replica.prompt(group[0])[0]) for group in groups])
    else:
        scored = _score_rows(replica, segments)
    results, vocabulary = [], replica.target
    for segment, scores in zip(segments, scored, strict=True):
        ids = list(map(int, segment.target))
        if vocabulary.search_forces_bos and ids[:1] == [replica.prompt(segment)[1]]:
            scores[0] = 0.0  # as in a search, the forced BOS is not scored
        results.append([Candidate(ids, sum(scores), scores)])
    return results


def _score_rows(replica: Replica, segments: Sequence[Segment]) -> list[list[float]]:
    """Return the log-probabilities of each target's tokens and EOS, from a padded batch. It works for any model."""
    model, vocabulary, rows = replica.model, replica.target, np.arange(len(segments))
    labels = replica.upload(Sentences.from_ids([segment.target for segment in segments], vocabulary).padded(rows)[0])
    inputs = torch.cat([replica.upload(np.array([replica.prompt(one)[:1] for one in segments])), labels[:, :-1]], 1)
    state, count, parts = replica.start(segments, 1), max(_TOKENS_PER_PASS[replica.device.type] // len(rows), 1), []
    for tokens, expected in zip(inputs.split(count, 1), labels.split(count, 1), strict=True):
        log_probs = model.head.log_probs(model.advance(tokens[:, None].contiguous(), state)[:, 0], state.memory)
        parts.append(log_probs.gather(2, expected[:, :, None])[:, :, 0])
    return [row[: len(one.target) + 1] for one, row in zip(segments, torch.cat(parts, dim=1).tolist(), strict=True)]


def _group_by_source(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    for _, adjacent in groupby(segments, lambda segment: (segment.options.language, *segment.source)):
        group = list(adjacent)
        size = max(_MAX_TREE_TOKENS // max(segment.length for segment in group), 1)
        yield from (group[start : start + size] for start in range(0, len(group), size))


class _PrefixTree:
    """The decoder's inputs for one source. Each target is a beam, and a node belongs to the first that reaches it."""

    def __init__(self, segments: Sequence[Segment], bos: int) -> None:
        self.segments = segments
        self.unscored = min(len(segment.prefix) for segment in segments)  # that many first nodes need no logits
        self.nodes: list[tuple[int, int, int]] = []  # token, beam and position
        self.paths: list[list[int]] = [[] for _ in segments]  # each target's nodes
        self.scores: list[list[float]] = []
        children: dict[tuple[int, int], int] = {}
        for beam, (segment, path) in enumerate(zip(segments, self.paths, strict=True)):
            node = -1
            for position, token in enumerate([bos, *segment.target]):
                path.append(node := children.setdefault((node, token), len(self.nodes)))
                if node == len(self.nodes):
                    self.nodes.append((token, beam, position))


def _score_trees(replica: Replica, trees: Sequence[_PrefixTree]) -> list[list[float]]:
    """Like `_score_rows`. Each pass takes a few whole trees of similar size, so that little is padding."""
    by_size, start = sorted(trees, key=lambda tree: -len(tree.nodes)), 0
    while start < len(by_size):
        count = max(_NODES_PER_PASS[replica.device.type] // len(by_size[start].nodes), 1)
        _score_batch(replica, by_size[start : start + count])
        start += count
    return [scores for tree in trees for scores in tree.scores]


def _score_batch(replica: Replica, trees: Sequence[_PrefixTree]) -> None:
    model, size, width = replica.model, len(trees[0].nodes), max(len(tree.paths) for tree in trees)
    nodes = np.array([tree.nodes + tree.nodes[:1] * (size - len(tree.nodes)) for tree in trees])  # padded with the root
    labels = np.zeros((len(trees), size, width), dtype=np.int64)  # each beam's next token after each node
    backpointers = np.zeros((len(trees), width, nodes[:, :, 2].max() + 1), dtype=np.int64)
    for row, tree in enumerate(trees):
        for beam, (segment, path) in enumerate(zip(tree.segments, tree.paths, strict=True)):
            labels[row, path, beam] = [*segment.target, replica.target.eos]
            backpointers[row, beam, : len(path)] = nodes[row, path, 1]
    tokens, beams, positions = replica.upload(nodes.transpose(2, 0, 1).copy())
    started = replica.start([tree.segments[0] for tree in trees], width)
    state = TreeState(started, beams, positions, replica.upload(backpointers))
    hidden, count = model.advance(tokens[:, None], state)[:, 0], _TOKENS_PER_PASS[replica.device.type]
    needed = np.arange(max(len(tree.nodes) - tree.unscored for tree in trees))
    scored = np.minimum(np.array([[tree.unscored] for tree in trees]) + needed, size - 1)[:, :, None]
    hidden = hidden.take_along_dim(replica.upload(scored), 1)
    next_tokens = replica.upload(np.take_along_axis(labels, scored, 1))
    parts = zip(hidden.split(count, 1), next_tokens.split(count, 1), strict=True)
    scores = torch.cat([model.head.log_probs(part, state.memory).gather(2, expected) for part, expected in parts], 1)
    tables = np.zeros(labels.shape, dtype=np.float32)
    np.put_along_axis(tables, scored, scores.cpu().numpy(), 1)
    for tree, table in zip(trees, tables, strict=True):
        tree.scores = [table[path, beam].tolist() for beam, path in enumerate(tree.paths)]
