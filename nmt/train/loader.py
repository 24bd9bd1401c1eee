"""A run's stream of batches, and the processes that make its noise and sample its subwords in time.

This rank's share of each update, made ready while the update before it is computed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from nmt.data.batch import Batch, DataShard, TokenPairs
from nmt.data.noise.transform import learn_noise
from nmt.data.prepared import PreparedData
from nmt.data.sampler import BatchSampler, WeightedCorpus, batch_by_size
from nmt.data.store import Sentences
from nmt.data.subword_regularization import SubwordRegularizer, regularized_corpora
from nmt.log import log
from nmt.parallel.children import CAN_START_CHILDREN, ChildProcess
from nmt.parallel.ranks import Ranks
from nmt.parallel.threads import ThreadPool
from nmt.train.config import TrainConfig

_SHARD_PAIRS = 1024  # each chunk has a seed, so this may never change
_THREADS_PER_WORKER = {"cpu": 8, "cuda": 2}
_MOST_WORKERS = 8  # for a rank

_Transform = Callable[[DataShard], TokenPairs]


@contextmanager
def data_loader(config: TrainConfig, data: PreparedData, ranks: Ranks) -> Iterator[tuple[BatchSampler, PreparedData]]:
    """The batches, and the data with the validation pairs that the run is to use."""
    corpora, tokens = config.data.corpora(), config.data.batch_tokens
    assert tokens, "the plan chooses it where the user has not"
    parts = [WeightedCorpus(rows, corpora[key].weight) for key, rows in data.corpus_rows().items()]
    if len(parts) > 1:
        shares = ", ".join(f"{part.epoch_size} from {key}" for key, part in zip(data.sizes, parts, strict=True))
        log.info(f"Pairs in an epoch: {shares}.")
    corruption, valid = ranks.run_on_main(partial(learn_noise, config.data, data))
    sampling = SubwordRegularizer(config.data, data) if regularized_corpora(config.data) else None
    transforms = [transform for transform in (corruption, sampling) if transform]
    with ExitStack() as stack:
        workers = min(torch.get_num_threads() // _THREADS_PER_WORKER[ranks.device.type], _MOST_WORKERS)
        workers *= CAN_START_CHILDREN
        renew = stack.enter_context(closing(_PoolTransformer(data, transforms, ranks, workers))) if transforms else None
        batches = BatchSampler(data.pairs, tokens, config.seed, config.data.batch_size, parts, renew, data.augmented)
        yield batches, replace(data, valid=valid, gold=data.gold if valid == data.valid else None)


def _transformed(transforms: Sequence[_Transform], chunk: DataShard) -> TokenPairs:
    for transform in transforms:
        chunk = chunk._replace(pairs=transform(chunk))
    return chunk.pairs


class _PoolTransformer:
    """The ranks share out a pool's chunks. Each has them made by its workers, or else itself, when they are needed."""

    def __init__(self, data: PreparedData, transforms: Sequence[_Transform], ranks: Ranks, workers: int) -> None:
        transform = partial(_transformed, transforms)
        self._pairs, self._augmented, self._transform, self._ranks = data.pairs, data.augmented, transform, ranks
        self._workers = [ChildProcess(f"data worker {index}", threads=1) for index in range(workers)]
        self._threads = ThreadPool(max(workers, 1))
        self._idle: SimpleQueue[ChildProcess] = SimpleQueue()
        for worker in self._workers:
            worker.send(lambda: transform)
        for worker in self._workers:
            worker.result()
            self._idle.put(worker)

    def __call__(self, rows: np.ndarray, seed: tuple[int, ...]) -> Callable[[], TokenPairs]:
        def make(start: int) -> TokenPairs:
            part = rows[start : start + _SHARD_PAIRS]
            pairs = TokenPairs(self._pairs.source.take(part), self._pairs.target.take(part))
            chunk = DataShard(
                self._augmented.original_rows(part) if self._augmented else part, pairs, f"{seed} {start}"
            )
            return self._delegate(chunk) if self._workers else self._transform(chunk)

        ranks, starts = self._ranks, range(0, len(rows), _SHARD_PAIRS)
        own = starts[ranks.rank :: ranks.world_size] if self._workers else ()
        futures = {start: self._threads.submit(partial(make, start)) for start in own}

        def finish() -> TokenPairs:
            chunks = ranks.map(lambda start: futures[start].result() if futures else make(start), starts)
            sources, targets = [chunk.source for chunk in chunks], [chunk.target for chunk in chunks]
            return TokenPairs(Sentences.concatenate(sources), Sentences.concatenate(targets))

        return finish

    def _delegate(self, chunk: DataShard) -> TokenPairs:
        worker = self._idle.get()
        try:
            worker.send(chunk)
            pairs: TokenPairs = worker.result()
            return pairs
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.close()


class Batching(NamedTuple):
    micro_tokens: int
    is_varlen: bool = False


@dataclass(frozen=True)
class RankBatch:
    micro_batches: list[Batch]
    weight: float  # on its summed loss, so that the mean gradient of all ranks is that of the update's mean loss
    epochs: float  # how much of the data has been used, with this update


def _owners(rows: int, ranks: int) -> np.ndarray:
    """Rows ascend in length. They are dealt back and forth from the longest, so that the ranks get equal work."""
    turns = np.arange(rows)[::-1] % (2 * ranks)
    return np.minimum(turns, 2 * ranks - 1 - turns)


class Prefetcher:
    """Every rank draws the same batches, so none has to be told its share, or the update's count of tokens."""

    def __init__(self, batches: BatchSampler, batching: Batching, ranks: Ranks, edit_weight: float = 1.0) -> None:
        """`batching` may change until the first share is taken."""
        self._batches, self.batching, self._ranks, self._edit_weight = batches, batching, ranks, edit_weight
        self._position = batches.state_dict()  # behind the batch that is being made
        self._ahead: Future[RankBatch] | None = None
        self._thread = ThreadPool(1)

    def __next__(self) -> RankBatch:
        share = (self._ahead or self._start_share()).result()
        self._position = self._batches.state_dict()
        self._ahead = self._start_share()
        return replace(share, micro_batches=[batch.to(self._ranks.device) for batch in share.micro_batches])

    def close(self) -> None:
        self._thread.close()

    def _start_share(self) -> Future[RankBatch]:
        rows = next(self._batches)  # in this thread, because the ranks exchange the pairs of a noisy pool
        return self._thread.submit(partial(self._make_share, self._batches.pairs, rows, self._batches.epochs))

    def _make_share(self, pairs: TokenPairs, rows: np.ndarray, epochs: float) -> RankBatch:
        ranks = self._ranks
        own = rows[_owners(len(rows), ranks.world_size) == ranks.rank]
        weight = ranks.world_size / int(pairs.target.lengths(rows).sum())
        if not len(own):  # a rank with no pair must still run a backward pass, for the others wait in theirs
            own, weight = rows[:1], 0.0
        host, is_varlen = torch.device("cpu"), self.batching.is_varlen
        batches = [pairs.batch(part, host, self._edit_weight, is_varlen) for part in self._cut(pairs, own)]
        if ranks.device.type == "cuda":
            with torch.cuda.device(ranks.device):  # else pinning, in a new thread, would take memory on cuda:0
                batches = [batch.pin_memory() for batch in batches]
        return RankBatch(batches, weight, epochs)

    def _cut(self, pairs: TokenPairs, rows: np.ndarray) -> list[np.ndarray]:
        widths, tokens = pairs.widths(rows), self.batching.micro_tokens
        # Even parts, since a last few rows would cost a pass over all the weights.
        parts = math.ceil(len(rows) / max(tokens // widths[-1], 1))
        return batch_by_size(rows, widths, tokens, math.ceil(len(rows) / parts))

    def state_dict(self) -> dict[str, Any]:
        return self._position

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before the first share is taken."""
        self._batches.load_state_dict(state)
        self._position = state
