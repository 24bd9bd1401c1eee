"""Who searches the batches: threads around one replica, or a process with a replica for each device."""

import math
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import NamedTuple, Protocol

import torch

from nmt.decode.replica import Replica
from nmt.decode.search import Found
from nmt.decode.tasks import Task
from nmt.errors import UserError
from nmt.models.contract import Model
from nmt.models.ensemble import Ensemble, EnsembleSpec
from nmt.models.folder import ModelSpec, find_model, load_spec, loading_weights, read_tensors
from nmt.models.packing import ready_to_decode
from nmt.models.weights import distinct_weights, own_weights
from nmt.ops.allocator import release_freed_memory, retain_freed_memory
from nmt.options import path_list
from nmt.parallel.children import Child, await_answers, children_for
from nmt.parallel.devices import Devices, choose_devices, choose_dtype
from nmt.parallel.threads import own_cores

ModelName = str | Path
_Parts = Sequence[tuple[ModelSpec, dict[str, torch.Tensor]]]  # each member, and its weights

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


class _Member(NamedTuple):
    """A model with its weights loaded, some of which may be mapped from a file."""

    spec: ModelSpec
    model: Model
    borrowed: set[int]


def load_workers(
    model: ModelName | Sequence[ModelName], devices: Devices, precision: str, allow_code: bool
) -> tuple[EnsembleSpec, Workers]:
    names = path_list(model)
    if not names or not all(name and isinstance(name, str | os.PathLike) for name in names):
        raise UserError(f"model must be a folder, a hub name or a list of those, not {model!r}")
    chosen = choose_devices(devices)
    dtype, folders = choose_dtype(precision, chosen), [find_model(name) for name in names]
    spec = EnsembleSpec([load_spec(folder, allow_code) for folder in folders])
    spec.check_targets(names)
    members = list(map(_load, folders, spec.members))
    if len(chosen) > 1:  # all get the weights that were read here, though a running nmt-train may replace the file
        parts = [(replace(one, config=one.config.portable()), distinct_weights(built)) for one, built, _ in members]
        return spec, ProcessWorkers(parts, chosen, dtype, precision)
    return spec, ThreadWorkers(_replica(members, chosen[0], dtype, precision), spec.is_thread_safe)


def _load(folder: Path, spec: ModelSpec) -> _Member:
    model = spec.build_blank()
    with loading_weights(folder):
        return _Member(spec, model, spec.lend(model, read_tensors(folder, spec)))


def _replica(members: Sequence[_Member], device: torch.device, dtype: torch.dtype, precision: str) -> Replica:
    for spec, model, borrowed in members:
        ready_to_decode(model, device, spec.config.usable_dtype(dtype))
        release_freed_memory()
        own_weights(model, borrowed)
    model = Ensemble([member.model for member in members]) if len(members) > 1 else members[0].model
    return Replica(model, members[0].spec.tokenizers.target.vocabulary, precision)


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

    def __init__(self, members: _Parts, devices: Sequence[torch.device], dtype: torch.dtype, precision: str) -> None:
        self.device_type, self.count = devices[0].type, len(devices)
        self._idle: SimpleQueue[Child] = SimpleQueue()
        self._failure: str | None = None
        with ExitStack() as stack:
            self._children = stack.enter_context(children_for("worker", devices))
            for child, device in zip(self._children, devices, strict=True):
                child.send(partial(_make_replica, members, device, dtype, precision))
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


def _make_replica(parts: _Parts, device: torch.device, dtype: torch.dtype, precision: str) -> Replica:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    members = [_Member(spec, model := spec.build_blank(), spec.lend(model, weights)) for spec, weights in parts]
    replica = _replica(members, device, dtype, precision)
    retain_freed_memory()
    return replica
