"""An engine owns the pools on one device. It creates and sizes them, and recovers when a step fails."""

import math
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from threading import Lock

import torch

from nmt.decode.engine.continuous import ContinuousPool
from nmt.decode.engine.cuda_graphs import Graphs
from nmt.decode.engine.fixed import FixedPool
from nmt.decode.engine.pools import SEARCHES, OnePassPool, Pool
from nmt.decode.engine.queue import Outcome, Queue, WorkItem
from nmt.decode.replica import Replica
from nmt.decode.request import PoolKey
from nmt.errors import UserError
from nmt.log import log
from nmt.models.contract import ContinuousBatchingModel
from nmt.parallel.devices import is_out_of_memory, use_device
from nmt.parallel.memory import free_memory

MEMORY_FRACTION = 0.5  # of the free memory, for all of a device's engines together
_MIN_SLOTS, _SLOTS_FACTOR = 8, 4  # a pool has 8, 32, 128... slots, up to the device's limit
_REGROW_SECONDS = 5  # between attempts to grow a pool that memory kept small
_MAX_IDLE_POOLS = 4
_OOM_BACKOFF_SECONDS = 300  # pools stay small this long after an OOM, which another program may have caused
_TF32_LOCK = Lock()
_PROBE_LENGTH = 16
_STATE_FACTOR = 4  # margin over the probe, for longer outputs, copies of a growing KV cache, and temporaries


class Engine:
    def __init__(self, replica: Replica, graphs: Graphs | None = None, max_memory: float = MEMORY_FRACTION) -> None:
        """A new pool takes at most the fraction `max_memory` of the free memory."""
        self._replica, self._graphs, self._max_memory = replica, graphs, max_memory
        self._shape = replica.model.cache_shape() if isinstance(replica.model, ContinuousBatchingModel) else None
        self._pools: dict[PoolKey, Pool] = {}  # the least recently filled first
        self._draining: list[Pool] = []  # replaced by larger ones, and finishing their segments
        self._max_slots: dict[PoolKey, int] = {}  # after an OOM
        self._backoff_until = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._busy_pools())

    def running_counts(self) -> Mapping[PoolKey, int]:
        return {key: len(pool.running) for key, pool in self._pools.items()}

    def fill(self, queue: Queue) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for key, waiting in queue.waiting_counts().items():
            pool = None
            try:
                with self._computing():
                    pool = self._pool_for(key, waiting)
                    if items := queue.take(key, *pool.room(waiting)):
                        pool.admit(items)
            except Exception as error:
                outcomes += self._recover(pool, error) if pool else _failed(queue.take(key, 1), error)
        return outcomes

    def step(self) -> list[Outcome]:
        outcomes = []
        for pool in self._busy_pools():
            try:
                with self._computing():
                    outcomes += pool.step()
            except Exception as error:
                outcomes += self._recover(pool, error)
        self._draining = [pool for pool in self._draining if pool.running]
        return outcomes

    def drop_aborted(self) -> None:
        for pool in self._busy_pools():
            if slots := [slot for slot, item in pool.running.items() if item.is_aborted]:
                with self._computing():
                    pool.release(slots)

    def free_memory(self, completely: bool) -> None:
        kept = 0 if completely else _MIN_SLOTS
        self._pools, self._draining = {key: pool for key, pool in self._pools.items() if pool.size <= kept}, []

    def _busy_pools(self) -> list[Pool]:
        return [pool for pool in (*self._draining, *self._pools.values()) if pool.running]

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """TF32 is a process-wide setting, so only fp32 models set it, one engine at a time."""
        replica = self._replica
        sets_tf32 = replica.device.type == "cuda" and replica.backend.dtype == torch.float32
        with (
            _TF32_LOCK if sets_tf32 else nullcontext(),
            use_device(replica.device, replica.precision if sets_tf32 else None),
            torch.inference_mode(),
        ):
            yield

    def _pool_for(self, key: PoolKey, waiting: int) -> Pool:
        """Return the pool for `key`, replacing it with a larger one if more segments are waiting than it holds."""
        now, pool = time.monotonic(), self._pools.get(key)
        if now > self._backoff_until:
            self._max_slots.clear()
        max_slots, size = self._max_slots.get(key) or self._replica.limits.slots(key), _MIN_SLOTS
        while size < waiting + (len(pool.running) if pool else 0):
            size *= _SLOTS_FACTOR
        size = min(size, max_slots)
        if not pool or (pool.size < size and pool.room(0)[0] and now > pool.memory_checked + _REGROW_SECONDS):
            self._drop_idle_pools(_MAX_IDLE_POOLS)
            larger = self._new_pool(key, size)
            if larger.size < size and self._drop_idle_pools(0):
                larger = self._new_pool(key, size)
            if not pool or larger.size > pool.size:
                self._draining += [pool] if pool else []
                pool = larger
            pool.memory_checked = now if pool.size < size else -math.inf
        self._pools.pop(key, None)
        self._pools[key] = pool
        return pool

    def _drop_idle_pools(self, kept: int) -> bool:
        idle = [key for key, pool in self._pools.items() if not pool.running]
        for key in idle[: max(len(idle) - kept, 0)]:
            del self._pools[key]
        return len(idle) > kept

    def _new_pool(self, key: PoolKey, size: int) -> Pool:
        """Create a pool of `size` slots, or of as many as fit in memory."""
        replica, limits = self._replica, self._replica.limits
        budget = free_memory(replica.device) * self._max_memory
        # Bytes per slot: logits and log-probabilities, and for top-p a sorted copy, its indices and its sums.
        # Users' processors make copies too.
        makes_copies = key.search == "sampling" or key.has_user_processors
        score_bytes = key.width * replica.target.size * (40 if makes_copies else 12)
        search_bytes = score_bytes + (3 * key.width + 2) * key.capacity * 8
        if key.shortlist and (output := replica.model.head.kernel_output):  # a slot's own rows of the output layer
            search_bytes += key.capacity * output[0].inputs * output[0].dtype.itemsize
        if self._shape and key.search in SEARCHES:
            slot_bytes = search_bytes + self._shape.bytes_per_slot(key.width, key.capacity)
            size, tokens = min(size, max(int(budget / slot_bytes), 1)), key.batch_tokens or limits.encoder_tokens
            return ContinuousPool(replica, key, size, tokens, self._graphs, self._shape)
        size, tokens = min(size, max(int(budget / 2 / search_bytes), 1)), key.batch_tokens or limits.batch_tokens
        if replica.is_async and not key.batch_tokens:
            tokens = min(tokens, max(int(budget / 2 / self._bytes_per_token(key.width)), 1))
        return (FixedPool if key.search in SEARCHES else OnePassPool)(replica, key, size, tokens, self._graphs)

    def _bytes_per_token(self, width: int) -> float:
        """Estimate a fixed batch's memory per source token. Only the model knows its state, so run one step."""
        replica = self._replica
        memory = replica.encode(*[[[source.eos] * _PROBE_LENGTH] for source in replica.sources])
        state = replica.model.start(memory, width)
        replica.model.advance(memory.source.new_full((1, width, 1), replica.target.bos), state)
        return _STATE_FACTOR * state.nbytes / _PROBE_LENGTH

    def _recover(self, pool: Pool, error: Exception) -> list[Outcome]:
        """Discard the pool, and restart its segments in one of half the size.

        That repeats until they fit in memory, or until the request that raises is alone, and only that one fails.
        """
        key, items, is_oom = pool.key, list(pool.running.values()), is_out_of_memory(error)
        pool.running = {}
        if self._pools.get(key) is pool:
            del self._pools[key]
        if is_oom:
            traceback.clear_frames(error.__traceback__)  # they hold the failed step's tensors
            self._drop_idle_pools(0)
            if self._graphs:
                self._graphs.release()
        if is_oom and len(items) > 1:
            if not self._max_slots:
                log.warning(f"{self._replica.device} ran out of memory with {len(items)} sentences; trying fewer.")
            self._max_slots[key], self._backoff_until = len(items) // 2, time.monotonic() + _OOM_BACKOFF_SECONDS
            return [(item, key) for item in items]
        is_shared = len({item.request for item in items}) > 1
        if is_shared or (is_oom and pool.size > 1):
            return [(item, key._replace(batch_size=max(len(items) // 2, 1))) for item in items]
        return _failed(items, error)


def _failed(items: list[WorkItem], error: Exception) -> list[Outcome]:
    if is_out_of_memory(error):
        cause, error = error, UserError("one sentence does not fit in memory; lower beam or max_input_length")
        error.__cause__ = cause
    return [(item, error) for item in items]
