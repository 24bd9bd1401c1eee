"""The processes of one run, as each of them sees the others.

Averaging the ranks' gradients.
"""

import pickle
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import takewhile
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from nmt.errors import picklable_error
from nmt.parallel.shared_memory import MOST_GATHERED_BYTES, SharedMemoryGroup

Item = TypeVar("Item")
Result = TypeVar("Result")

# A death is noticed at once, by other means. These are for a rank that is stuck, or a machine that has vanished.
TIMEOUT = timedelta(hours=24)  # outlasts the preparation of any corpus, and any save
_STEP_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order. The default is a process on its own."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_ranks: tuple[int, ...] = (0,)  # those on this machine
    cpu_group: Any = None  # a Gloo group for Python's values, which never waits for a GPU
    step_group: Any = None  # another, for what they agree on at each step
    device_group: Any = None  # the group for tensors on the devices
    local_group: Any = None  # the same, for `local_ranks`
    shared_memory: SharedMemoryGroup | None = None  # a faster one for them, where the system allows it

    @classmethod
    def join(cls, device: torch.device) -> "Ranks":
        """Once torch.distributed has been initialised."""
        hosts, steps = (dist.new_group(backend="gloo", timeout=timeout) for timeout in (TIMEOUT, _STEP_TIMEOUT))
        ranks = cls(device, dist.get_rank(), dist.get_world_size(), cpu_group=hosts, step_group=steps)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        gpus = ranks.all_gather(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)
        has_own_gpus = all(gpus) and len(set(gpus)) == len(gpus)  # NCCL refuses two ranks on one
        backend = "nccl" if has_own_gpus else "gloo"
        gradients = local_group = dist.new_group(backend=backend, timeout=_STEP_TIMEOUT)
        names = ranks.all_gather(socket.gethostname())
        machines = {name: [rank for rank, other in enumerate(names) if other == name] for name in names}
        if len(machines) > 1:
            local_group, _ = dist.new_subgroups_by_enumeration(list(machines.values()), _STEP_TIMEOUT, backend)
        local_ranks = tuple(machines[names[ranks.rank]])
        ranks = replace(ranks, local_ranks=local_ranks, device_group=gradients, local_group=local_group)
        return replace(ranks, shared_memory=ranks._share_memory())

    def _share_memory(self) -> SharedMemoryGroup | None:
        group = SharedMemoryGroup(self.local_ranks.index(self.rank), len(self.local_ranks), _STEP_TIMEOUT)
        if group.connect(lambda own: list(map(self.all_gather(own).__getitem__, self.local_ranks))) and group.count > 1:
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
        """Each value's maximum over the ranks."""
        if self.world_size == 1:
            return list(values)
        if rows := self._gather_locally(values):
            return list(map(max, *rows))
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.step_group)
        return tensor.tolist()

    def fast_all_gather(self, value: Item) -> list[Item]:
        """`gather` for ranks that arrive together, which is quicker on one machine."""
        return self._gather_locally(value) or self.all_gather(value)

    def _gather_locally(self, value: Item) -> list[Item] | None:
        if not (self.shared_memory and self.is_single_node):
            return None
        content = pickle.dumps(value)
        contents = self.shared_memory.all_gather(content if len(content) <= MOST_GATHERED_BYTES else b"")
        return list(map(pickle.loads, contents)) if all(contents) else None

    def barrier(self, meanwhile: Iterable[Callable[[], object]]) -> None:
        """Wait for the others, and do as many of these jobs as there is time for."""
        if self.world_size == 1:
            return
        arrival = dist.all_reduce(torch.zeros(1), group=self.step_group, async_op=True)
        for job in takewhile(lambda _: not arrival.is_completed(), meanwhile):
            job()
        arrival.wait()

    def ring_shift(self, tensor: torch.Tensor) -> None:
        """Send it to the next rank of a ring, and overwrite it with that of the one before."""
        if self.world_size == 1:
            return
        sent = (
            tensor.cpu() if dist.get_backend(self.device_group) == "gloo" else tensor
        )  # Gloo sends from the host only
        received, after, before = (
            torch.empty_like(sent),
            (self.rank + 1) % self.world_size,
            (self.rank - 1) % self.world_size,
        )
        moves = [(dist.isend, sent, after), (dist.irecv, received, before)]
        for request in dist.batch_isend_irecv([dist.P2POp(*move, self.device_group) for move in moves]):
            request.wait()
        tensor.copy_(received)

    def all_gather(self, value: Item) -> list[Item]:
        if self.world_size == 1:
            return [value]
        contents = [b""] * self.world_size
        dist.all_gather_object(contents, cloudpickle.dumps(value), self.cpu_group)
        return [value if index == self.rank else pickle.loads(content) for index, content in enumerate(contents)]

    def run_and_gather(self, function: Callable[[], Result]) -> list[Result]:
        """What `function` gives on every rank. If it raises on any, all raise the same error."""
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
        """As `each`, for a result that stays where it is."""
        results: list[Result] = []
        self.run_and_gather(lambda: results.append(function()))
        return results[0]

    def run_on_main(self, function: Callable[[], Result]) -> Result:
        """Run it on the first rank, for all."""
        results: list[Any] = self.run_and_gather(function if self.is_main else lambda: None)
        return results[0]

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Deal the items out, and give every rank all the results, in order."""
        shares = self.run_and_gather(lambda: [function(item) for item in items[self.rank :: self.world_size]])
        return [shares[place % self.world_size][place // self.world_size] for place in range(len(items))]


_ONE_BUCKET_MB = 2**20  # an exchange that takes the rank's own core cannot overlap, so each bucket only adds a wait


def data_parallel(module: nn.Module, ranks: Ranks, uses_every_parameter: bool) -> DistributedDataParallel:
    shares_memory = ranks.shared_memory and ranks.is_single_node and ranks.device.type == "cpu"
    wrapped = DistributedDataParallel(
        module,
        process_group=ranks.device_group,
        find_unused_parameters=not uses_every_parameter,
        gradient_as_bucket_view=True,
        bucket_cap_mb=_ONE_BUCKET_MB if shares_memory else None,
    )
    if shares_memory:
        wrapped.register_comm_hook(ranks, _through_shared_memory)
    return wrapped


def _through_shared_memory(ranks: Ranks, bucket: dist.GradBucket) -> Future[Tensor]:
    assert ranks.shared_memory
    ranks.shared_memory.average(gradients := bucket.buffer())
    (done := Future[Tensor]()).set_result(gradients)
    return done
