"""The pools of one device: which there are, how large they may be, and what happens when one fails."""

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

MEMORY_SHARE = 0.5  # of what is free, for all of a device's engines
_SMALLEST_POOL, _POOL_FACTOR = 8, 4  # slots: a pool has 8, 32, 128 and so on, or as many as it may
_SECONDS_BETWEEN_CHECKS = 5  # of whether a pool that was short of memory can grow
_MOST_IDLE_POOLS = 4
_SECONDS_OF_CAUTION = 300  # after running out of memory, which another program may have held only for a while
_TF32_SWITCH = Lock()
_PROBE_LENGTH = 16
_STATE_FACTOR = 4  # over a probe's: outputs are longer, a KV cache is copied as it grows, and there are temporaries


class Engine:
    def __init__(self, replica: Replica, graphs: Graphs | None = None, memory_share: float = MEMORY_SHARE) -> None:
        """A new pool takes at most `memory_share` of what is free."""
        self._replica, self._graphs, self._memory_share = replica, graphs, memory_share
        self._shape = replica.model.cache_shape() if isinstance(replica.model, ContinuousBatchingModel) else None
        self._pools: dict[PoolKey, Pool] = {}  # the least recently filled first
        self._outgrown: list[Pool] = []  # they admit no more
        self._caps: dict[PoolKey, int] = {}  # on slots, since memory ran out
        self._cautious_until = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._busy_pools())

    def held(self) -> Mapping[PoolKey, int]:
        return {kind: len(pool.running) for kind, pool in self._pools.items()}

    def fill(self, queue: Queue) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for kind, waiting in queue.demand().items():
            pool = None
            try:
                with self._computing():
                    pool = self._pool_for(kind, waiting)
                    if tasks := queue.take(kind, *pool.room(waiting)):
                        pool.admit(tasks)
            except Exception as error:
                outcomes += self._recover(pool, error) if pool else _failed(queue.take(kind, 1), error)
        return outcomes

    def step(self) -> list[Outcome]:
        outcomes = []
        for pool in self._busy_pools():
            try:
                with self._computing():
                    outcomes += pool.step()
            except Exception as error:
                outcomes += self._recover(pool, error)
        self._outgrown = [pool for pool in self._outgrown if pool.running]
        return outcomes

    def drop_abandoned(self) -> None:
        for pool in self._busy_pools():
            if slots := [slot for slot, task in pool.running.items() if task.is_abandoned]:
                with self._computing():
                    pool.release(slots)

    def free_memory(self, completely: bool) -> None:
        kept = 0 if completely else _SMALLEST_POOL
        self._pools, self._outgrown = {kind: pool for kind, pool in self._pools.items() if pool.size <= kept}, []

    def _busy_pools(self) -> list[Pool]:
        return [pool for pool in (*self._outgrown, *self._pools.values()) if pool.running]

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """TF32 is a switch for the whole process, so only a model in fp32 touches it, one engine at a time."""
        replica = self._replica
        needs_switch = replica.device.type == "cuda" and replica.backend.dtype == torch.float32
        with (
            _TF32_SWITCH if needs_switch else nullcontext(),
            use_device(replica.device, replica.precision if needs_switch else None),
            torch.inference_mode(),
        ):
            yield

    def _pool_for(self, kind: PoolKey, waiting: int) -> Pool:
        now, pool = time.monotonic(), self._pools.get(kind)
        if now > self._cautious_until:
            self._caps.clear()
        most, size = self._caps.get(kind) or self._replica.limits.slots(kind), _SMALLEST_POOL
        while size < waiting + (len(pool.running) if pool else 0):
            size *= _POOL_FACTOR
        size = min(size, most)
        if not pool or (pool.size < size and pool.room(0)[0] and now > pool.memory_checked + _SECONDS_BETWEEN_CHECKS):
            self._drop_idle_pools(_MOST_IDLE_POOLS)
            larger = self._new_pool(kind, size)
            if larger.size < size and self._drop_idle_pools(0):
                larger = self._new_pool(kind, size)
            if not pool or larger.size > pool.size:
                self._outgrown += [pool] if pool else []
                pool = larger
            pool.memory_checked = now if pool.size < size else -math.inf
        self._pools.pop(kind, None)
        self._pools[kind] = pool
        return pool

    def _drop_idle_pools(self, kept: int) -> bool:
        idle = [kind for kind, pool in self._pools.items() if not pool.running]
        for kind in idle[: max(len(idle) - kept, 0)]:
            del self._pools[kind]
        return len(idle) > kept

    def _new_pool(self, kind: PoolKey, size: int) -> Pool:
        """With fewer slots, if the memory needs that."""
        replica, limits = self._replica, self._replica.limits
        budget = free_memory(replica.device) * self._memory_share
        # Logits and log-probabilities; a nucleus takes a sorted copy, its indices and their sums.
        scores = kind.width * replica.target.size * (40 if kind.search == "sampling" else 12)
        search = scores + (3 * kind.width + 2) * kind.capacity * 8
        if self._shape and kind.search in SEARCHES:
            size = min(size, max(int(budget / (search + self._shape.bytes_per_slot(kind.width, kind.capacity))), 1))
            tokens = kind.batch_tokens or limits.encoder_tokens
            return ContinuousPool(replica, kind, size, tokens, self._graphs, self._shape)
        size, tokens = min(size, max(int(budget / 2 / search), 1)), kind.batch_tokens or limits.batch_tokens
        if replica.is_async and not kind.batch_tokens:
            tokens = min(tokens, max(int(budget / 2 / self._bytes_for_a_token(kind.width)), 1))
        return (FixedPool if kind.search in SEARCHES else OnePassPool)(replica, kind, size, tokens, self._graphs)

    def _bytes_for_a_token(self, width: int) -> float:
        """Of the source, in a fixed batch. Only the model knows what its state holds, so it is tried."""
        replica = self._replica
        memory = replica.encode(*[[[source.eos] * _PROBE_LENGTH] for source in replica.sources])
        state = replica.model.start(memory, width)
        replica.model.advance(memory.source.new_full((1, width, 1), replica.target.bos), state)
        return _STATE_FACTOR * state.nbytes / _PROBE_LENGTH

    def _recover(self, pool: Pool, error: Exception) -> list[Outcome]:
        """The pool is given up. Its tasks start again in one of half the size, until a culprit fails alone."""
        kind, tasks, is_memory = pool.key, list(pool.running.values()), is_out_of_memory(error)
        pool.running = {}
        if self._pools.get(kind) is pool:
            del self._pools[kind]
        if is_memory:
            traceback.clear_frames(error.__traceback__)  # they hold the failed step's tensors
            self._drop_idle_pools(0)
            if self._graphs:
                self._graphs.release()
        if is_memory and len(tasks) > 1:
            if not self._caps:
                log.warning(
                    f"{self._replica.device} ran out of memory with {len(tasks)} sentences; going on with fewer."
                )
            self._caps[kind], self._cautious_until = len(tasks) // 2, time.monotonic() + _SECONDS_OF_CAUTION
            return [(task, kind) for task in tasks]
        has_company = len({task.request for task in tasks}) > 1
        if has_company or (is_memory and pool.size > 1):
            return [(task, kind._replace(batch_size=max(len(tasks) // 2, 1))) for task in tasks]
        return _failed(tasks, error)


def _failed(tasks: list[WorkItem], error: Exception) -> list[Outcome]:
    if is_out_of_memory(error):
        cause, error = error, UserError("one sentence does not fit in memory; lower beam or max_input_length")
        error.__cause__ = cause
    return [(task, error) for task in tasks]
