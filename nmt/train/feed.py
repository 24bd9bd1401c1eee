"""This rank's share of each update, made ready while the update before it is computed."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nmt.data.batch import Batch, TokenPairs
from nmt.data.buckets import cut_batches
from nmt.data.stream import ShuffledBatches
from nmt.parallel.ranks import Ranks
from nmt.parallel.threads import Threads


class Batching(NamedTuple):
    micro_tokens: int
    is_varlen: bool = False


@dataclass(frozen=True)
class Share:
    micro_batches: list[Batch]
    weight: float  # on its summed loss, so that the mean gradient of all ranks is that of the update's mean loss
    epochs: float  # how much of the data has been used, with this update


def _owners(rows: int, ranks: int) -> np.ndarray:
    """Rows ascend in length. They are dealt back and forth from the longest, so that the ranks get equal work."""
    turns = np.arange(rows)[::-1] % (2 * ranks)
    return np.minimum(turns, 2 * ranks - 1 - turns)


class Feed:
    """Every rank draws the same batches, so none has to be told its share, or the update's count of tokens."""

    def __init__(self, batches: ShuffledBatches, batching: Batching, ranks: Ranks, edit_weight: float = 1.0) -> None:
        """`batching` may change until the first share is taken."""
        self._batches, self.batching, self._ranks, self._edit_weight = batches, batching, ranks, edit_weight
        self._position = batches.state_dict()  # behind the batch that is being made
        self._ahead: Future[Share] | None = None
        self._thread = Threads(1)

    def __next__(self) -> Share:
        share = (self._ahead or self._start_share()).result()
        self._position = self._batches.state_dict()
        self._ahead = self._start_share()
        return replace(share, micro_batches=[batch.to(self._ranks.device) for batch in share.micro_batches])

    def close(self) -> None:
        self._thread.close()

    def _start_share(self) -> Future[Share]:
        rows = next(self._batches)  # in this thread, because the ranks exchange the pairs of a noisy pool
        return self._thread.submit(partial(self._make_share, self._batches.pairs, rows, self._batches.epochs))

    def _make_share(self, pairs: TokenPairs, rows: np.ndarray, epochs: float) -> Share:
        ranks = self._ranks
        own = rows[_owners(len(rows), ranks.count) == ranks.index]
        weight = ranks.count / int(pairs.target.lengths(rows).sum())
        if not len(own):  # a rank with no pair must still run a backward pass, for the others wait in theirs
            own, weight = rows[:1], 0.0
        host, is_varlen = torch.device("cpu"), self.batching.is_varlen
        batches = [pairs.batch(part, host, self._edit_weight, is_varlen) for part in self._cut(pairs, own)]
        if ranks.device.type == "cuda":
            with torch.cuda.device(ranks.device):  # else pinning, in a new thread, would take memory on cuda:0
                batches = [batch.pinned() for batch in batches]
        return Share(batches, weight, epochs)

    def _cut(self, pairs: TokenPairs, rows: np.ndarray) -> list[np.ndarray]:
        widths, tokens = pairs.widths(rows), self.batching.micro_tokens
        # Even parts, since a last few rows would cost a pass over all the weights.
        parts = math.ceil(len(rows) / max(tokens // widths[-1], 1))
        return cut_batches(rows, widths, tokens, math.ceil(len(rows) / parts))

    def state_dict(self) -> dict[str, Any]:
        return self._position

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before the first share is taken."""
        self._batches.load_state_dict(state)
        self._position = state
