"""Collectives through shared memory, with a thread for each rank, and how ranks divide their work."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch
from helpers import CPU, random_ids, token_pairs
from torch.testing import assert_close

from nmt.data.sampler import BatchSampler
from nmt.parallel import shared_memory
from nmt.parallel.ranks import Ranks
from nmt.parallel.shared_memory import SharedMemoryGroup
from nmt.train.loader import Batching, Prefetcher
from nmt.train.optim.zero import ZeroSharding, partition

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's /proc")


def on_ranks(count, work, seconds=20, connects=True):
    values, barrier = [None] * count, threading.Barrier(count, timeout=20)

    def rank(index):
        def gather(value):
            values[index] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        with closing(SharedMemoryGroup(index, count, timedelta(seconds=seconds))) as group:
            assert group.connect(gather) == connects
            return work(group)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(rank, range(count)))


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_rank_gets_the_mean_and_the_same_bits(count, dtype, monkeypatch):
    monkeypatch.setattr(shared_memory, "_WINDOW_BYTES", 1000)
    monkeypatch.setattr(shared_memory, "_MIN_CHUNK_BYTES", 256)
    tensors = [torch.randn(count, size, dtype=dtype) for size in (1, 4, 240, 241, 3001, 2)]
    means = [tensor.mean(0) for tensor in tensors]
    on_ranks(count, lambda group: [group.all_reduce_mean(tensor[group.rank]) for tensor in tensors])
    assert_close([tensor[0] for tensor in tensors], means)
    assert all((tensor == tensor[0]).all() for tensor in tensors)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_non_finite_value_on_one_rank_reaches_all(value):
    tensor = torch.ones(3, 9).fill_diagonal_(value)
    tensor[0, 8] = value
    on_ranks(3, lambda group: group.all_reduce_mean(tensor[group.rank]))
    assert (~tensor.isfinite()).nonzero()[:, 1].tolist() == [0, 1, 2, 8] * 3


def test_values_are_gathered_in_order_and_no_file_stays_open():
    before = psutil.Process().num_fds()
    gathered = on_ranks(3, lambda group: [group.all_gather(bytes([turn, group.rank])) for turn in range(50)])
    assert gathered == [[[bytes([turn, rank]) for rank in range(3)] for turn in range(50)]] * 3
    assert psutil.Process().num_fds() <= before


def test_no_rank_waits_for_one_that_has_gone_or_is_stuck():
    with pytest.raises(RuntimeError, match="closed its connection"):
        on_ranks(3, lambda group: group.rank == 1 or group.barrier())
    with pytest.raises(RuntimeError, match="has not answered"):
        on_ranks(2, lambda group: threading.Event().wait(0.5) if group.rank else group.barrier(), seconds=0.05)


def test_another_processs_files_are_not_taken_for_a_ranks(monkeypatch):
    offer = SharedMemoryGroup._create_handles
    monkeypatch.setattr(
        SharedMemoryGroup, "_create_handles", lambda *arguments: offer(*arguments)._replace(name="nmt-elsewhere")
    )
    on_ranks(2, id, connects=False)


@pytest.mark.parametrize("count", [2, 3, 6])
def test_each_weight_comes_from_its_owner(count):
    def work(group):
        shapes = [((3, 5), torch.float32), ((7,), torch.bfloat16), ((), torch.float64), ((40, 9), torch.float32)]
        weights = [torch.zeros(shape, dtype=dtype) for shape, dtype in shapes]
        shards = ZeroSharding([weights], Ranks(CPU, group.rank, count, tuple(range(count)), shared_memory=group))
        for number, weight in enumerate(weights, 1):
            weight.data = torch.full_like(weight, -1 if weight in shards.remote_weights else number)  # as a model may
        shards.all_gather()
        return [weight.unique().tolist() for weight in weights], len(weights) - len(shards.remote_weights)

    values, owned = zip(*on_ranks(count, work), strict=True)
    assert values == ([[1], [2], [3], [4]],) * count and sum(owned) == 4


def test_muons_matrices_are_balanced_whatever_the_embedding_weighs():
    matrices = [torch.empty(rows, 8) for rows in (8, 16, 8, 32, 32) * 6]
    shards = partition([matrices, [torch.empty(9000, 8)]], 4)
    assert [sum(len(weight) for weight in shard) % 9000 for shard in shards] == [144] * 4


@pytest.mark.parametrize("count", [2, 3, 8])
def test_the_ranks_get_equal_work_from_pairs_of_unequal_length(count):
    lengths = np.arange(1, 49)
    pairs, tokens = token_pairs(random_ids(lengths), random_ids(lengths)), []
    for index in range(count):
        with closing(Prefetcher(BatchSampler(pairs, 9999, 1), Batching(9999), Ranks(CPU, index, count))) as prefetcher:
            tokens.append(next(prefetcher).micro_batches[0].target_tokens)
    assert tokens == [(lengths + 1).sum() / count] * count


@pytest.mark.parametrize("size", [1, 10**6])
def test_a_value_too_large_for_a_pipe_goes_through_gloo_on_every_rank(size, monkeypatch):
    monkeypatch.setattr(Ranks, "all_gather", lambda *_: "by Gloo")

    def work(group):
        return Ranks(CPU, group.rank, 2, (0, 1), shared_memory=group).fast_all_gather("a" * size * group.rank)

    assert on_ranks(2, work) == [["", "a"] if size == 1 else "by Gloo"] * 2
