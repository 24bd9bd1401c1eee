"""CUDA graphs for training steps. Without them, a GPU spends most of a step waiting for Python to launch kernels.

A graph has fixed shapes, so batches are padded to a few bucket shapes, with a graph for each.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nmt.data.batch import Batch
from nmt.decode.engine.cuda_graphs import Graphs, Work, graphs_for
from nmt.log import ANY_RANK, log
from nmt.models.contract import Loss, Model
from nmt.models.lstm import LSTM
from nmt.models.transformer import Transformer
from nmt.models.universal import UniversalTransformer

PASSES_TO_CAPTURE = 3  # the first measures the memory, and the second warms up its shape
_MAX_GRAPHS = 256
_MAX_MEMORY_FRACTION = 1 / 3  # for an eager step; the graphs need as much again, and some more for padding
_MIN_UNITS = 8  # a size is rounded up to a multiple of 1/16 to 1/8 of itself
_MIN_VARLEN_UNITS = 22  # a varlen batch to a multiple of 1/44 to 1/22, so its padding averages under 3%
_LENGTH_RATIOS = 4  # the shorter side is padded to a whole number of quarters of the longer
_FIRST_PADDING_SEGMENT = 2**30


class BucketShape(NamedTuple):
    sentences: int
    source_length: int
    target_length: int

    @property
    def positions(self) -> int:
        return self.sentences * (self.source_length + self.target_length)

    @classmethod
    def for_batch(cls, batch: Batch) -> "BucketShape":
        lengths = batch.source.size(1), batch.target.size(1)
        if batch.is_varlen:
            unit = _unit(max(lengths), _MIN_VARLEN_UNITS)
            return cls(1, *(n + -n % unit for n in lengths))
        quarter = _round_up(max(lengths)) / _LENGTH_RATIOS
        return cls(_round_up(len(batch.source)), *(math.ceil(math.ceil(n / quarter) * quarter) for n in lengths))


def _round_up(size: int) -> int:
    return size + -size % _unit(size, _MIN_UNITS)


def _unit(size: int, min_units: int) -> int:
    """The largest power of two that fits into `size` at least `min_units` times."""
    return 1 << max((size // min_units).bit_length() - 1, 0)


def pad_batch(batch: Batch, shape: BucketShape) -> Batch:
    """Pad a batch to `shape` without changing its loss: the added labels have a weight of zero.

    An added row has one source token. A varlen batch gets one-token sentences, whose targets need no source.
    """
    rows, length = batch.target.shape

    def pad_2d(tensor: Tensor, columns: int) -> Tensor:
        return F.pad(tensor, (0, columns - tensor.size(1), 0, shape.sentences - rows))

    def pad_1d(tensor: Tensor) -> Tensor:
        return F.pad(tensor, (0, shape.sentences * shape.target_length - len(tensor)))

    def pad_segments(ids: Tensor, columns: int) -> Tensor:
        added = torch.arange(_FIRST_PADDING_SEGMENT, _FIRST_PADDING_SEGMENT + columns - ids.size(1), device=ids.device)
        return torch.cat([ids, added[None]], dim=1)

    pad_mask, indices = pad_segments if batch.is_varlen else pad_2d, batch.label_positions
    source_mask = pad_mask(batch.source_mask, shape.source_length)
    loss_weights = torch.ones_like(indices, dtype=torch.float32) if batch.loss_weights is None else batch.loss_weights
    if not batch.is_varlen:
        source_mask[:, 0].fill_(True)
    return replace(
        batch,
        source=pad_2d(batch.source, shape.source_length),
        source_mask=source_mask,
        target=pad_2d(batch.target, shape.target_length),
        target_mask=pad_mask(batch.target_mask, shape.target_length),
        label_positions=pad_1d(indices.add(indices // length, alpha=shape.target_length - length)),
        labels=pad_1d(batch.labels),
        loss_weights=pad_1d(loss_weights),
    )


def is_built_in(model: nn.Module) -> bool:
    return type(model) in (UniversalTransformer, LSTM) or (isinstance(model, Transformer) and model.is_unchanged)


def supports_graphs(model: nn.Module, dtype: torch.dtype) -> bool:
    """fp16 is not supported, because the graph computes the gradients before the loss is scaled."""
    return is_built_in(model) and dtype != torch.float16


def graphed_model(model: Model, dtype: torch.dtype, device: torch.device) -> "GraphedModel | None":
    is_supported = supports_graphs(model, dtype)
    if not is_supported and device.type == "cuda":
        log.warning("train.cuda_graphs has no effect on a custom model, or in fp16.")
    graphs = graphs_for(model, device, "Training") if is_supported else None
    return GraphedModel(model, graphs) if graphs else None


class GraphedModel(nn.Module):
    """Wraps a model. One replay runs the forward and backward passes, and autograd only returns the gradients.

    The optimizer's step is a separate graph for all shapes, so gradient accumulation and DDP can run in between.
    """

    def __init__(self, model: Model, graphs: Graphs) -> None:
        super().__init__()
        self.model, self._passes = model, _ForwardBackward(model)
        self._graphs: Graphs | None = graphs
        self._warmed_up: set[tuple[BucketShape, float]] = set()
        self._captured: dict[tuple[BucketShape, float], tuple[Batch, Work]] = {}
        self._replay_step: Work | None = None
        self._calls, self._has_stepped = 0, False
        self.graph_padding = 0  # positions added to batches so far

    @property
    def is_usable(self) -> bool:
        return self._graphs is not None

    def forward(self, batch: Batch, label_smoothing: float) -> Loss:
        self._calls += 1
        if self._calls == 1 and self._graphs:
            torch.cuda.reset_peak_memory_stats(batch.source.device)
        if self._calls == 2 and _is_low_on_memory(batch.source.device):  # a run starts with its largest batch
            self._fall_back()
        outputs = self._run_bucketed(batch, label_smoothing) if self._graphs and self._calls > 1 else None
        if outputs is None:
            return self.model(batch, label_smoothing)
        total, *metrics = outputs
        total = _PrecomputedGradients.apply(total, self._passes.gradients, *self._passes.aliases)
        return Loss(total, dict(zip(self._passes.metrics, metrics, strict=True)))

    def _run_bucketed(self, batch: Batch, label_smoothing: float) -> Sequence[Tensor] | None:
        key = (shape := BucketShape.for_batch(batch)), label_smoothing
        if key not in self._captured and len(self._captured) == _MAX_GRAPHS:
            return None
        self.graph_padding += shape.positions - batch.padded_tokens
        batch = pad_batch(batch, shape)
        if key not in self._warmed_up:  # libraries initialize for each new shape, which a capture does not allow
            self._warmed_up.add(key)
            return self._passes(batch, label_smoothing)
        if key not in self._captured:
            assert self._graphs
            if torch.cuda.mem_get_info(device := batch.source.device)[0] < torch.cuda.max_memory_allocated(device):
                torch.cuda.empty_cache()  # a capture cannot reuse the memory that eager steps have cached
            if not (replay := self._graphs.capture(lambda: self._passes(batch, label_smoothing))):
                self._fall_back()
                torch.clear_autocast_cache()  # the capture's casts never ran
                return None
            self._captured[key] = batch, replay
        inputs, replay = self._captured[key]
        for name, tensor in vars(batch).items():
            if isinstance(tensor, Tensor):
                getattr(inputs, name).copy_(tensor)
        return replay()

    def step(self, optimize: Callable[[bool], Tensor]) -> Tensor:
        """Run `optimize(is_capturing)`, which updates the weights from their gradients, from a graph if possible."""
        weights, buffers = list(self._passes.aliases), self._passes.gradients
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        is_complete = len(gradients) == len(weights)
        if not (self._graphs and buffers and is_complete and self._has_stepped):
            self._has_stepped |= is_complete  # each replay would reset optimizer state that was created in the graph
            return optimize(False)
        torch._foreach_copy_(buffers, gradients)
        if not self._replay_step:
            _set_gradients(weights, buffers)
            self._replay_step = self._graphs.capture(lambda: [optimize(True)])
        if self._replay_step:
            return self._replay_step()[0]
        self._fall_back()
        _set_gradients(weights, gradients)
        return optimize(False)

    def reset(self, is_usable: bool = True) -> None:
        """Drop the captured graphs and free their memory."""
        if self._graphs:
            self._graphs.release()
        self._graphs = self._graphs if is_usable else None
        self._warmed_up, self._captured, self._replay_step, self._calls = set(), {}, None, 0
        self._passes.gradients = []

    def _fall_back(self) -> None:
        if self._graphs and not self._graphs.has_failed:  # a failed capture has already logged a warning
            message = "Training goes on without CUDA graphs, for lack of memory; lower train.micro_batch_tokens."
            log.warning(message, extra=ANY_RANK)
        self.reset(is_usable=False)


def _set_gradients(weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient


def _is_low_on_memory(device: torch.device) -> bool:
    available = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)  # the GPU may be shared
    return torch.cuda.max_memory_allocated(device) > _MAX_MEMORY_FRACTION * available


class _ForwardBackward:
    """Runs both passes on aliases of the weights. DDP ties the real ones' gradients to a stream that cannot capture."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.aliases = {weight: nn.Parameter(weight.detach()) for weight in model.parameters() if weight.requires_grad}
        self.gradients: list[Tensor] = []  # static buffers, shared by all graphs
        self.metrics: list[str] = []

    def __call__(self, batch: Batch, label_smoothing: float) -> list[Tensor]:
        """Return the loss and then the metrics. The gradients go into `self.gradients`."""
        with _swap_parameters(self._model, self.aliases):
            total, metrics = self._model(batch, label_smoothing)
            with torch.autocast(total.device.type, enabled=False):
                gradients = torch.autograd.grad(total, list(self.aliases.values()), materialize_grads=True)
        self.gradients = self.gradients or [torch.empty_like(weight) for weight in self.aliases]
        torch._foreach_copy_(self.gradients, [gradient.contiguous() for gradient in gradients])
        self.metrics = list(metrics)
        return [output.detach() for output in (total, *metrics.values())]


@contextmanager
def _swap_parameters(model: Model, replacements: dict[nn.Parameter, nn.Parameter]) -> Iterator[None]:
    """torch's `functional_call` would not restore a module that has two names, such as a joint embedding."""
    originals = [(module, *named) for module in model.modules() for named in module.named_parameters(recurse=False)]
    try:
        for module, name, weight in originals:
            setattr(module, name, replacements.get(weight, weight))
        yield
    finally:
        for module, name, weight in originals:
            setattr(module, name, weight)


class _PrecomputedGradients(torch.autograd.Function):
    """Its backward pass must come before the next batch's forward pass, which overwrites the gradients."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return total.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, scale)
