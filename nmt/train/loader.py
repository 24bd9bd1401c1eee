"""The data loader: batches, worker processes for noise and subword sampling, and the prefetcher."""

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

_SHARD_PAIRS = 1024  # each shard has its own seed, so changing this changes every run's data
_THREADS_PER_WORKER = {"cpu": 8, "cuda": 2}
_MAX_WORKERS = 8  # per rank

_Transform = Callable[[DataShard], TokenPairs]


@contextmanager
def data_loader(config: TrainConfig, data: PreparedData, ranks: Ranks) -> Iterator[tuple[BatchSampler, PreparedData]]:
    """Yield the batch sampler, and `data` with the validation pairs to use (noise may have changed them)."""
    passes, tokens = config.data.passes(data.sizes), config.data.batch_tokens
    assert tokens, "the plan fills in the default"
    parts = [WeightedCorpus(rows, passes[key]) for key, rows in data.corpus_rows().items()]
    if len(parts) > 1:
        _log_mix(dict(zip(data.sizes, parts, strict=True)))
    noise, valid = ranks.run_on_main(partial(learn_noise, config.data, data))
    sampling = SubwordRegularizer(config.data, data) if regularized_corpora(config.data) else None
    transforms = [transform for transform in (noise, sampling) if transform]
    with ExitStack() as stack:
        workers = min(torch.get_num_threads() // _THREADS_PER_WORKER[ranks.device.type], _MAX_WORKERS)
        workers *= CAN_START_CHILDREN
        pools = stack.enter_context(closing(_PoolTransform(data, transforms, ranks, workers))) if transforms else None
        batches = BatchSampler(data.pairs, tokens, config.seed, config.data.batch_size, parts, pools, data.augmented)
        yield batches, replace(data, valid=valid, gold=data.gold if valid == data.valid else None)


def _log_mix(corpora: dict[str, WeightedCorpus]) -> None:
    total = sum(corpus.epoch_size for corpus in corpora.values())
    shares = (
        f"{corpus.epoch_size} from {key} ({corpus.epoch_size / total:.1%}, passes: {round(corpus.weight, 2):g})"
        for key, corpus in corpora.items()
    )
    log.info(f"Pairs in an epoch: {', '.join(shares)}.")


def _apply_transforms(transforms: Sequence[_Transform], shard: DataShard) -> TokenPairs:
    for transform in transforms:
        shard = shard._replace(pairs=transform(shard))
    return shard.pairs


class _PoolTransform:
    """Applies noise and subword sampling to a pool of pairs.

    The pool is split into shards with their own seeds, so any rank or worker gives the same result for a shard.
    A rank's workers start on its shards ahead of time. Without workers, the rank transforms them on demand.
    """

    def __init__(self, data: PreparedData, transforms: Sequence[_Transform], ranks: Ranks, workers: int) -> None:
        transform = partial(_apply_transforms, transforms)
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
            original_rows = self._augmented.original_rows(part) if self._augmented else part
            shard = DataShard(original_rows, pairs, f"{seed} {start}")
            return self._run_in_worker(shard) if self._workers else self._transform(shard)

        ranks, starts = self._ranks, range(0, len(rows), _SHARD_PAIRS)
        local = starts[ranks.rank :: ranks.world_size] if self._workers else ()
        futures = {start: self._threads.submit(partial(make, start)) for start in local}

        def finish() -> TokenPairs:
            shards = ranks.map(lambda start: futures[start].result() if futures else make(start), starts)
            sources, targets = [shard.source for shard in shards], [shard.target for shard in shards]
            return TokenPairs(Sentences.concatenate(sources), Sentences.concatenate(targets))

        return finish

    def _run_in_worker(self, shard: DataShard) -> TokenPairs:
        worker = self._idle.get()
        try:
            worker.send(shard)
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
    weight: float  # scales the summed loss, so that DDP's mean gradient is that of the mean loss per token
    epochs: float  # epochs completed after this update


def _assign_ranks(rows: int, world_size: int) -> np.ndarray:
    """Assign length-sorted rows to ranks in snake order, longest first, so that the ranks get equal work."""
    turns = np.arange(rows)[::-1] % (2 * world_size)
    return np.minimum(turns, 2 * world_size - 1 - turns)


class Prefetcher:
    """Builds this rank's next micro-batches in a thread, in pinned memory for a GPU, while the current update runs.

    All ranks draw the same batches, so each knows its rows and the update's token count without communication.
    """

    def __init__(self, batches: BatchSampler, batching: Batching, ranks: Ranks, edit_weight: float = 1.0) -> None:
        """`batching` may be changed until the first batch is taken."""
        self._batches, self.batching, self._ranks, self._edit_weight = batches, batching, ranks, edit_weight
        self._position = batches.state_dict()  # excludes the prefetched batch
        self._next: Future[RankBatch] | None = None
        self._thread = ThreadPool(1)

    def __next__(self) -> RankBatch:
        rank_batch = (self._next or self._prefetch()).result()
        self._position = self._batches.state_dict()
        self._next = self._prefetch()
        return replace(rank_batch, micro_batches=[batch.to(self._ranks.device) for batch in rank_batch.micro_batches])

    def close(self) -> None:
        self._thread.close()

    def _prefetch(self) -> Future[RankBatch]:
        rows = next(self._batches)  # not in the thread, since a new pool needs collectives
        return self._thread.submit(partial(self._make_batch, self._batches.pairs, rows, self._batches.epochs))

    def _make_batch(self, pairs: TokenPairs, rows: np.ndarray, epochs: float) -> RankBatch:
        ranks = self._ranks
        local = rows[_assign_ranks(len(rows), ranks.world_size) == ranks.rank]
        weight = ranks.world_size / int(pairs.target.lengths(rows).sum())
        if not len(local):  # a rank with no pair still runs a backward pass, since DDP waits for it
            local, weight = rows[:1], 0.0
        cpu, is_varlen = torch.device("cpu"), self.batching.is_varlen
        batches = [pairs.batch(part, cpu, self._edit_weight, is_varlen) for part in self._split(pairs, local)]
        if ranks.device.type == "cuda":
            with torch.cuda.device(ranks.device):  # otherwise a new thread would create a context on cuda:0
                batches = [batch.pin_memory() for batch in batches]
        return RankBatch(batches, weight, epochs)

    def _split(self, pairs: TokenPairs, rows: np.ndarray) -> list[np.ndarray]:
        widths, tokens = pairs.widths(rows), self.batching.micro_tokens
        # Split evenly, because a small remainder would still cost a pass over all the weights.
        parts = math.ceil(len(rows) / max(tokens // widths[-1], 1))
        return batch_by_size(rows, widths, tokens, math.ceil(len(rows) / parts))

    def state_dict(self) -> dict[str, Any]:
        return self._position

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call this before the first batch is taken."""
        self._batches.load_state_dict(state)
        self._position = state
