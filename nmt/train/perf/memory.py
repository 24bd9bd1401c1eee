"""Sizes micro-batches, and finds out at the start of a run whether the largest batch fits in memory."""

import math

import numpy as np
import torch

from nmt.data.batch import Batch, TokenPairs
from nmt.data.store import Sentences
from nmt.parallel.memory import available_memory, free_memory
from nmt.parallel.ranks import Ranks
from nmt.train.loader import Batching
from nmt.train.optim.ema import EMA
from nmt.train.updater import Updater

_ACTIVATION_FRACTION = 0.2  # of a GPU's free memory; CUDA graphs need as much again, and validation needs its own


def max_micro_batch_tokens(updater: Updater, pairs: TokenPairs) -> int:
    """Estimate the largest micro-batch that a GPU can afford."""
    widest, width = _widest(pairs)
    weight_bytes = sum(weight.nbytes for weight in updater.model.train().parameters())
    budget = free_memory(updater.device) * _ACTIVATION_FRACTION - (2 + updater.buffers_to_allocate) * weight_bytes
    return int(budget / _bytes_per_row(updater, widest)) * width


def dry_run_largest_batch(
    updater: Updater, ema: EMA, pairs: TokenPairs, batching: Batching, tokens: int, ranks: Ranks
) -> None:
    """Run a rank's largest micro-batch forward and backward. Raises if memory runs out.

    This pass also sets the order of DDP's buckets, so the first update after a resume rounds like any other.
    """
    widest, width = _widest(pairs)
    rows = max(min(batching.micro_tokens // width, math.ceil(tokens // width / ranks.world_size), len(pairs)), 1)
    model, buffers = updater.model.train(), updater.buffers_to_allocate + ema.needs_allocation
    saved_buffers = {name: tensor.clone() for name, tensor in model.named_buffers()}  # such as running statistics
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if updater.device.type == "cpu":
        # Linux kills a process that asks for too much, rather than failing the call, so estimate before trying.
        row_bytes = _bytes_per_row(updater, widest)
        weight_bytes, trained_bytes = (sum(weight.nbytes for weight in part) for part in (model.parameters(), trained))
        casts = 2 * updater.dtype.itemsize / 4  # a prepacked copy of the weights for each pass
        needed = rows * row_bytes + (1 + buffers) * trained_bytes + casts * weight_bytes
        if needed > available_memory() // len(ranks.local_ranks):
            raise MemoryError
    reserved = [torch.empty_like(weight) for weight in trained for _ in range(buffers)]
    batch = widest.batch(np.zeros(rows, dtype=np.int64), updater.device, is_varlen=batching.is_varlen)
    # The largest graph is captured first, so that all others fit in its memory. Ranks must make equally many passes.
    for _ in range(int(ranks.all_reduce_max(updater.warmup_passes)[0])):
        updater.loss(batch).total.backward()
    del reserved
    model.zero_grad()
    model.load_state_dict(saved_buffers, strict=False)


def _widest(pairs: TokenPairs) -> tuple[TokenPairs, int]:
    widest = TokenPairs(_longest(pairs.source), _longest(pairs.target))
    return widest, int(widest.widths(np.array([0]))[0])


def _bytes_per_row(updater: Updater, widest: TokenPairs) -> int:
    two, one = (_saved_bytes(updater, widest.batch(np.zeros(rows, dtype=np.int64), updater.device)) for rows in (2, 1))
    return two - one


def _longest(sentences: Sentences) -> Sentences:
    row = int(np.diff(sentences.offsets).argmax())
    return Sentences(sentences.tokens, sentences.offsets[row : row + 2], sentences.vocabulary)


def _saved_bytes(updater: Updater, batch: Batch) -> int:
    """The memory that the forward pass keeps for the backward pass."""
    storages = {}

    def count(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda packed: packed):
        updater.loss(batch, alone=True)
    total = sum(storage.nbytes() for storage in storages.values())
    storages.clear()
    return total
