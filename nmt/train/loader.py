"""A run's stream of batches, and the processes that make its noise and sample its subwords in time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import numpy as np
import torch

from nmt.data.batch import TokenPairs
from nmt.data.chunk import Chunk
from nmt.data.corruption import learn_noise
from nmt.data.prepared import PreparedData
from nmt.data.sampling import Sampling, sampled_corpora
from nmt.data.store import Sentences
from nmt.data.stream import Part, ShuffledBatches
from nmt.log import log
from nmt.parallel.children import CAN_START_CHILDREN, Child
from nmt.parallel.ranks import Ranks
from nmt.parallel.threads import Threads
from nmt.train.config import TrainConfig

_CHUNK_PAIRS = 1024  # each chunk has a seed, so this may never change
_THREADS_FOR_A_WORKER = {"cpu": 8, "cuda": 2}
_MOST_WORKERS = 8  # for a rank

_Transform = Callable[[Chunk], TokenPairs]


@contextmanager
def supply(config: TrainConfig, data: PreparedData, ranks: Ranks) -> Iterator[tuple[ShuffledBatches, PreparedData]]:
    """The batches, and the data with the validation pairs that the run is to use."""
    corpora, tokens = config.data.corpora(), config.data.batch_tokens
    assert tokens, "the plan chooses it where the user has not"
    parts = [Part(rows, corpora[key].weight) for key, rows in data.corpus_rows().items()]
    if len(parts) > 1:
        shares = ", ".join(f"{part.epoch_size} from {key}" for key, part in zip(data.sizes, parts, strict=True))
        log.info(f"Pairs in an epoch: {shares}.")
    corruption, valid = ranks.once(partial(learn_noise, config.data, data))
    sampling = Sampling(config.data, data) if sampled_corpora(config.data) else None
    transforms = [transform for transform in (corruption, sampling) if transform]
    with ExitStack() as stack:
        workers = min(torch.get_num_threads() // _THREADS_FOR_A_WORKER[ranks.device.type], _MOST_WORKERS)
        workers *= CAN_START_CHILDREN
        renew = stack.enter_context(closing(_RenewedPools(data, transforms, ranks, workers))) if transforms else None
        batches = ShuffledBatches(
            data.stored, tokens, config.seed, config.data.batch_size, parts, renew, data.augmented
        )
        yield batches, replace(data, valid=valid, gold=data.gold if valid == data.valid else None)


def _transformed(transforms: Sequence[_Transform], chunk: Chunk) -> TokenPairs:
    for transform in transforms:
        chunk = chunk._replace(pairs=transform(chunk))
    return chunk.pairs


class _RenewedPools:
    """The ranks share out a pool's chunks. Each has them made by its workers, or else itself, when they are needed."""

    def __init__(self, data: PreparedData, transforms: Sequence[_Transform], ranks: Ranks, workers: int) -> None:
        transform = partial(_transformed, transforms)
        self._pairs, self._augmented, self._transform, self._ranks = data.stored, data.augmented, transform, ranks
        self._workers = [Child(f"data worker {index}", threads=1) for index in range(workers)]
        self._threads = Threads(max(workers, 1))
        self._idle: SimpleQueue[Child] = SimpleQueue()
        for worker in self._workers:
            worker.send(lambda: transform)
        for worker in self._workers:
            worker.answer()
            self._idle.put(worker)

    def __call__(self, rows: np.ndarray, seed: tuple[int, ...]) -> Callable[[], TokenPairs]:
        def make(start: int) -> TokenPairs:
            part = rows[start : start + _CHUNK_PAIRS]
            pairs = TokenPairs(self._pairs.source.take(part), self._pairs.target.take(part))
            chunk = Chunk(self._augmented.original_rows(part) if self._augmented else part, pairs, f"{seed} {start}")
            return self._delegate(chunk) if self._workers else self._transform(chunk)

        ranks, starts = self._ranks, range(0, len(rows), _CHUNK_PAIRS)
        own = starts[ranks.index :: ranks.count] if self._workers else ()
        futures = {start: self._threads.submit(partial(make, start)) for start in own}

        def finish() -> TokenPairs:
            chunks = ranks.map(lambda start: futures[start].result() if futures else make(start), starts)
            sources, targets = [chunk.source for chunk in chunks], [chunk.target for chunk in chunks]
            return TokenPairs(Sentences.joined(sources), Sentences.joined(targets))

        return finish

    def _delegate(self, chunk: Chunk) -> TokenPairs:
        worker = self._idle.get()
        try:
            worker.send(chunk)
            pairs: TokenPairs = worker.answer()
            return pairs
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.close()
