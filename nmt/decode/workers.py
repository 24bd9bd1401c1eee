"""Who searches the batches: threads around one replica, or a process with a replica for each device."""

import math
import weakref
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import Protocol

import torch

from nmt.decode.replica import Found, Replica, Task
from nmt.errors import UserError
from nmt.models.contract import Model
from nmt.models.folder import ModelSpec, find_model, load_spec, loading_weights, read_tensors
from nmt.models.packing import ready_to_decode
from nmt.models.weights import distinct_weights, own_weights
from nmt.ops.allocator import release_freed_memory, retain_freed_memory
from nmt.parallel.children import Child, await_answers, children_for
from nmt.parallel.devices import Devices, choose_devices, choose_dtype
from nmt.parallel.threads import own_cores

_MOST_THREAD_WORKERS = 16  # they take turns to run Python


class Workers(Protocol):
    device_type: str
    are_threads: bool  # if so, they compute in the threads that call `run`, and those divide our cores

    @property
    def count(self) -> int: ...

    def run(self, task: Task, is_cancelled: Event) -> Found:
        """Called from up to `count` threads at once."""

    def check(self) -> None:
        """Raises if a worker has died."""

    def close(self) -> None: ...


def load_workers(name: str | Path, devices: Devices, precision: str, allow_code: bool) -> tuple[ModelSpec, Workers]:
    chosen = choose_devices(devices)
    dtype = choose_dtype(precision, chosen)
    spec = load_spec(folder := find_model(name), allow_code)
    model, dtype = spec.build_blank(), spec.config.usable_dtype(dtype)
    with loading_weights(folder):
        borrowed = spec.lend(model, read_tensors(folder, spec))
    if len(chosen) > 1:  # all get the weights that were read here, though a running nmt-train may replace the file
        return spec, ProcessWorkers(spec, distinct_weights(model), chosen, dtype, precision)
    return spec, ThreadWorkers(_replica(spec, model, borrowed, chosen[0], dtype, precision), spec.config.is_thread_safe)


def _replica(
    spec: ModelSpec,
    model: Model,
    borrowed: set[int],
    device: torch.device,
    dtype: torch.dtype,
    precision: str,
) -> Replica:
    ready_to_decode(model, device, dtype)
    release_freed_memory()
    own_weights(model, borrowed)
    return Replica(model, spec.tokenizers.target.vocabulary, precision)


class ThreadWorkers:
    """On a CPU, a batch for each core is faster than all cores on one batch. The threads share the weights."""

    are_threads = True

    def __init__(self, replica: Replica, is_thread_safe: bool) -> None:
        self._replica, self.device_type = replica, replica.device.type
        self._may_share = is_thread_safe and self.device_type == "cpu"

    @property
    def count(self) -> int:
        cores = own_cores() if self._may_share else 1
        return cores // math.ceil(cores / _MOST_THREAD_WORKERS)

    def run(self, task: Task, is_cancelled: Event) -> Found:
        return self._replica(task, [partial(_give_up_if, is_cancelled)])

    def check(self) -> None:
        pass

    def close(self) -> None:
        pass


def _give_up_if(is_cancelled: Event, *_: object) -> None:
    if is_cancelled.is_set():
        raise CancelledError


class ProcessWorkers:
    """Whichever is idle takes the next task."""

    are_threads = False

    def __init__(
        self,
        spec: ModelSpec,
        weights: dict[str, torch.Tensor],
        devices: Sequence[torch.device],
        dtype: torch.dtype,
        precision: str,
    ) -> None:
        self.device_type, self.count = devices[0].type, len(devices)
        self._idle: SimpleQueue[Child] = SimpleQueue()
        self._failure: str | None = None
        spec = replace(spec, config=spec.config.portable())
        with ExitStack() as stack:
            self._children = stack.enter_context(children_for("worker", devices))
            for child, device in zip(self._children, devices, strict=True):
                child.send(partial(_make_replica, spec, weights, device, dtype, precision))
                self._idle.put(child)
            await_answers(self._children)
            self._end = weakref.finalize(self, stack.pop_all().close)

    def run(self, task: Task, is_cancelled: Event) -> Found:
        child = self._idle.get()
        try:
            child.send(task)
            return child.answer()
        finally:
            self._idle.put(child)

    def check(self) -> None:
        if not self._failure and (dead := next((child for child in self._children if child.is_dead), None)):
            self._failure = str(dead.death())
            self._end()
        if self._failure:
            raise UserError(self._failure)

    def close(self) -> None:
        self._failure = "this Translator has been closed; load it again"
        self._end()


def _make_replica(
    spec: ModelSpec, weights: dict[str, torch.Tensor], device: torch.device, dtype: torch.dtype, precision: str
) -> Replica:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    borrowed = spec.lend(model := spec.build_blank(), weights)
    replica = _replica(spec, model, borrowed, device, dtype, precision)
    retain_freed_memory()
    return replica
