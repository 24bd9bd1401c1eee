"""Loading a model and starting its engines: threads around one replica, or a worker process for each device."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from nmt.decode.engine.client import EngineClient
from nmt.decode.engine.cuda_graphs import Graphs
from nmt.decode.engine.engine import MEMORY_FRACTION, Engine
from nmt.decode.engine.remote import EngineServer, RemoteEngine
from nmt.decode.engine.scheduler import Scheduler
from nmt.decode.engine.verify import select_backend
from nmt.decode.ensemble import Ensemble, EnsembleSpec
from nmt.decode.replica import Replica, limits_for
from nmt.errors import UserError
from nmt.formats.model_folder import ModelSpec, explain_load_errors
from nmt.formats.stored_model import StoredModel, find_models
from nmt.io.lazy_tensors import LazyTensor
from nmt.models.contract import Model
from nmt.models.custom.uncached import for_search
from nmt.models.prepacking import cpu_backend, use_backend
from nmt.models.weights import Unread, distinct_weights, read_parameters
from nmt.ops.cpu.allocator import release_freed_memory, retain_freed_memory
from nmt.options import path_list
from nmt.parallel.children import spawn_children, wait_for_results
from nmt.parallel.devices import Devices, choose_devices, choose_dtype
from nmt.parallel.threads import get_intra_op_threads

ModelNames = str | Path | Sequence[str | Path]  # a list is an ensemble
_Weights = Sequence[tuple[ModelSpec, dict[str, torch.Tensor]]]  # of each member

_MAX_CPU_ENGINES = 16  # more would contend for the GIL


class _Member(NamedTuple):
    """A model whose weights are being loaded."""

    spec: ModelSpec
    model: Model
    unread: Unread


class Loaded(NamedTuple):
    spec: EnsembleSpec
    engine: EngineClient
    stored: list[StoredModel]
    device: torch.device  # the first


def load_engine(model: ModelNames, devices: Devices, precision: str, allow_code: bool, average: bool = False) -> Loaded:
    names = path_list(model)
    if not names or not all(name and isinstance(name, str | os.PathLike) for name in names):
        raise UserError(f"model must be a folder, a hub name or a list of those, not {model!r}")
    chosen = choose_devices(devices)
    dtype, stored = choose_dtype(precision, chosen), find_models(names, average, allow_code)
    spec = EnsembleSpec([one.spec for one in stored])
    spec.check_targets([one.name for one in stored])
    spec.check_factors()
    return Loaded(spec, _start(list(map(_load, stored)), chosen, dtype, precision), stored, chosen[0])


def _start(
    members: Sequence[_Member], chosen: Sequence[torch.device], dtype: torch.dtype, precision: str
) -> EngineClient:
    if len(chosen) == 1:
        scheduler = start_engines(*_prepare_members(members, chosen[0], dtype, precision))
        return EngineClient(scheduler, on_gpu=chosen[0].type == "cuda")
    for member in members:
        read_parameters(member.unread, torch.device("cpu"), torch.float32)
    # Send the weights instead of their path, since a running nmt-train may replace the file.
    weights = [(replace(one, config=one.config.picklable()), distinct_weights(built)) for one, built, _ in members]
    with ExitStack() as stack:
        children = stack.enter_context(spawn_children("worker", chosen))
        for child, device in zip(children, chosen, strict=True):
            child.send(partial(_start_server, weights, device, dtype, precision))
        wait_for_results(children)
        limits = limits_for(chosen[0], [one.model for one in members], members[0].spec.tokenizers.target.vocabulary)
        engines = [RemoteEngine(child, limits, len(children)) for child in children]
        return EngineClient(Scheduler(engines, limits, shares_cores=False), children, stack.pop_all())


def build_replica(models: Sequence[Model], spec: EnsembleSpec, precision: str) -> Replica:
    sources = [spec.tokenizers.source_vocabulary, *(tokenizer.vocabulary for tokenizer in spec.other_sources)]
    model = Ensemble(models) if len(models) > 1 else models[0]
    return Replica(model, sources, spec.tokenizers.target.vocabulary, precision)


def prepare_replica(
    members: Sequence[tuple[Model, torch.dtype, Unread]],
    device: torch.device,
    make_replica: Callable[[], Replica],
    may_capture: bool = True,
) -> tuple[Replica, Graphs | None]:
    """Move each member to the device, and give it the fastest backend that works there."""
    if device.type != "cpu":
        for _, dtype, unread in members:
            read_parameters(unread, device, dtype)
        moved = [(model.to(device, dtype), dtype) for model, dtype, _ in members]
        return select_backend(moved, make_replica, may_capture)
    for model, dtype, unread in members:
        use_backend(model.to(device), cpu_backend(model, dtype), unread)
    return make_replica(), None


def start_engines(replica: Replica, graphs: Graphs | None = None, alone: bool = False) -> Scheduler:
    """Start one engine, or on a CPU several that share the weights, unless `alone` is set."""
    count = _MAX_CPU_ENGINES if replica.is_shareable and not alone else 1
    engines = [Engine(replica, graphs, MEMORY_FRACTION / min(count, get_intra_op_threads())) for _ in range(count)]
    return Scheduler(engines, replica.limits, shares_cores=replica.device.type == "cpu")


def _load(stored: StoredModel) -> _Member:
    model = stored.spec.build_empty()
    with explain_load_errors(stored.name):
        return _Member(stored.spec, model, stored.spec.attach_weights(model, stored.open()))


def _prepare_members(
    members: Sequence[_Member], device: torch.device, dtype: torch.dtype, precision: str
) -> tuple[Replica, Graphs | None]:
    specs, models = [member.spec for member in members], [for_search(member.model) for member in members]
    typed = [
        (model, one.spec.config.usable_dtype(dtype), one.unread) for one, model in zip(members, models, strict=True)
    ]
    prepared = prepare_replica(typed, device, partial(build_replica, models, EnsembleSpec(specs), precision))
    release_freed_memory()
    return prepared


def _start_server(weights: _Weights, device: torch.device, dtype: torch.dtype, precision: str) -> EngineServer:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    lazy = [(spec, {name: LazyTensor.of(tensor) for name, tensor in data.items()}) for spec, data in weights]
    members = [_Member(spec, model := spec.build_empty(), spec.attach_weights(model, data)) for spec, data in lazy]
    scheduler = start_engines(*_prepare_members(members, device, dtype, precision), alone=True)
    retain_freed_memory()
    return EngineServer(scheduler)
