"""The ranks of a run: their process groups, their collectives, and DistributedDataParallel.

Gradients go through the devices' backend. All other messages, such as the time and a request to stop, go through
Gloo or shared memory, so that they never wait for a GPU.
"""

import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import takewhile
from typing import Any, TypeVar, cast

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from nmt.errors import picklable_error
from nmt.parallel.shared_memory import MAX_GATHER_BYTES, SharedMemoryGroup

Item = TypeVar("Item")
Result = TypeVar("Result")

# The parent or the watchdog notices a dead rank at once. These are for a stuck rank or an unreachable node.
TIMEOUT = timedelta(hours=24)  # longer than any data preparation or save
_STEP_TIMEOUT = timedelta(minutes=30)
_SINGLE_BUCKET_MB = 2**20  # an all-reduce on the rank's own core cannot overlap, so more buckets only add barriers


@dataclass(frozen=True)
class Ranks:
    """One rank's view of the run. All ranks must make the same calls in the same order. The default is one process."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_ranks: tuple[int, ...] = (0,)  # the ranks on this node
    cpu_group: Any = None  # Gloo, for Python objects
    step_group: Any = None  # Gloo with a shorter timeout, for the messages of each step
    device_group: Any = None  # NCCL or Gloo, for tensors on the devices
    local_group: Any = None  # the same, for `local_ranks`
    shared_memory: SharedMemoryGroup | None = None  # a faster group for `local_ranks`, if the OS allows it

    @classmethod
    def join(cls, device: torch.device) -> "Ranks":
        """Create the process groups. torch.distributed must already be initialized."""
        cpu_group, step_group = (dist.new_group(backend="gloo", timeout=limit) for limit in (TIMEOUT, _STEP_TIMEOUT))
        ranks = cls(device, dist.get_rank(), dist.get_world_size(), cpu_group=cpu_group, step_group=step_group)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        gpus = ranks.all_gather(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)
        has_distinct_gpus = all(gpus) and len(set(gpus)) == len(gpus)  # NCCL rejects two ranks on one GPU
        backend = "nccl" if has_distinct_gpus else "gloo"
        device_group = local_group = dist.new_group(backend=backend, timeout=_STEP_TIMEOUT)
        names = ranks.all_gather(socket.gethostname())
        nodes = {name: [rank for rank, other in enumerate(names) if other == name] for name in names}
        if len(nodes) > 1:
            local_group, _ = dist.new_subgroups_by_enumeration(list(nodes.values()), _STEP_TIMEOUT, backend)
        local_ranks = tuple(nodes[names[ranks.rank]])
        ranks = replace(ranks, local_ranks=local_ranks, device_group=device_group, local_group=local_group)
        return replace(ranks, shared_memory=ranks._connect_shared_memory())

    def _connect_shared_memory(self) -> SharedMemoryGroup | None:
        group = SharedMemoryGroup(self.local_ranks.index(self.rank), len(self.local_ranks), _STEP_TIMEOUT)
        is_connected = group.connect(lambda value: list(map(self.all_gather(value).__getitem__, self.local_ranks)))
        if is_connected and group.world_size > 1:
            return group
        group.close()
        return None

    def leave(self) -> None:
        if self.shared_memory:
            self.shared_memory.close()
        for group in dict.fromkeys((self.local_group, self.device_group, self.step_group, self.cpu_group)):
            dist.destroy_process_group(group)

    def __str__(self) -> str:
        if not self.device_group:
            return str(self.device)
        threads = f" of {torch.get_num_threads()} thread(s)" if self.device.type == "cpu" else ""
        return f"{self.world_size} {self.device.type} rank(s){threads} over {dist.get_backend(self.device_group)}"

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_single_node(self) -> bool:
        return len(self.local_ranks) == self.world_size

    def all_reduce_max(self, *values: float) -> list[float]:
        if self.world_size == 1:
            return list(values)
        if rows := self._gather_locally(values):
            return list(map(max, *rows))
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.step_group)
        return tensor.tolist()

    def fast_all_gather(self, value: Item) -> list[Item]:
        """An `all_gather` for ranks that arrive together, as after a step. On one node it uses shared memory."""
        return self._gather_locally(value) or self.all_gather(value)

    def _gather_locally(self, value: Item) -> list[Item] | None:
        if not (self.shared_memory and self.is_single_node):
            return None
        payload = pickle.dumps(value)
        payloads = self.shared_memory.all_gather(payload if len(payload) <= MAX_GATHER_BYTES else b"")
        return list(map(pickle.loads, payloads)) if all(payloads) else None

    def barrier(self, idle_jobs: Iterable[Callable[[], object]]) -> None:
        """Wait for all ranks, and run as many of `idle_jobs` as there is time for."""
        if self.world_size == 1:
            return
        arrival = dist.all_reduce(torch.zeros(1), group=self.step_group, async_op=True)
        for job in takewhile(lambda _: not arrival.is_completed(), idle_jobs):
            job()
        arrival.wait()

    def ring_shift(self, tensor: torch.Tensor) -> None:
        """Send `tensor` to the next rank of a ring, and overwrite it with the previous rank's."""
        if self.world_size == 1:
            return
        sent = tensor.cpu() if dist.get_backend(self.device_group) == "gloo" else tensor  # Gloo sends only CPU tensors
        received = torch.empty_like(sent)
        send = dist.P2POp(dist.isend, sent, (self.rank + 1) % self.world_size, self.device_group)
        receive = dist.P2POp(dist.irecv, received, (self.rank - 1) % self.world_size, self.device_group)
        for request in dist.batch_isend_irecv([send, receive]):
            request.wait()
        tensor.copy_(received)

    def all_gather(self, value: Item) -> list[Item]:
        if self.world_size == 1:
            return [value]
        payloads = [b""] * self.world_size
        dist.all_gather_object(payloads, cloudpickle.dumps(value), self.cpu_group)
        return [value if rank == self.rank else pickle.loads(payload) for rank, payload in enumerate(payloads)]

    def run_and_gather(self, function: Callable[[], Result]) -> list[Result]:
        """Run `function` on all ranks, and return all results. If it raises on any rank, all raise that error."""
        if self.world_size == 1:
            return [function()]
        outcome: tuple[Any, Exception | None]
        try:
            outcome = function(), None
        except Exception as error:
            outcome = None, picklable_error(error)
        outcomes: list[Any] = self.all_gather(outcome)
        if failure := next((error for _, error in outcomes if error), None):
            raise failure
        return [value for value, _ in outcomes]

    def run_on_all(self, function: Callable[[], Result]) -> Result:
        """Like `run_and_gather`, but each rank keeps its own result."""
        results: list[Result] = []
        self.run_and_gather(lambda: results.append(function()))
        return results[0]

    def run_on_main(self, function: Callable[[], Result]) -> Result:
        """Run `function` on rank 0, and broadcast its result or its error."""
        return cast(Result, self.run_and_gather(function if self.is_main else lambda: None)[0])

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Shard `items` across the ranks, and give every rank all the results, in order."""
        results = self.run_and_gather(lambda: [function(item) for item in items[self.rank :: self.world_size]])
        return [results[index % self.world_size][index // self.world_size] for index in range(len(items))]


@contextmanager
def shared_rng(device: torch.device, seed: int) -> Iterator[None]:
    """A user's code that adds noise to the weights must add the same on all ranks, or they would drift apart."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def data_parallel(module: nn.Module, ranks: Ranks, uses_every_parameter: bool) -> DistributedDataParallel:
    uses_shared_memory = ranks.shared_memory and ranks.is_single_node and ranks.device.type == "cpu"
    wrapped = DistributedDataParallel(
        module,
        process_group=ranks.device_group,
        find_unused_parameters=not uses_every_parameter,
        gradient_as_bucket_view=True,
        bucket_cap_mb=_SINGLE_BUCKET_MB if uses_shared_memory else None,
    )
    if uses_shared_memory:
        wrapped.register_comm_hook(ranks, _shared_memory_hook)
    return wrapped


def _shared_memory_hook(ranks: Ranks, bucket: dist.GradBucket) -> Future[Tensor]:
    assert ranks.shared_memory
    ranks.shared_memory.all_reduce_mean(gradients := bucket.buffer())
    (done := Future[Tensor]()).set_result(gradients)
    return done
