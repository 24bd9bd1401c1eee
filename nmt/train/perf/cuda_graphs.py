"""Training steps as CUDA graphs. Otherwise a GPU spends most of a step waiting for Python to launch its kernels.

Filling batches up to a few fixed shapes, since a CUDA graph serves only one.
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

_FEWEST_UNITS = 8  # in a padded size, so padding adds under an eighth to it
_FEWEST_VARLEN_UNITS = 22  # in the larger of a variable-length batch's token counts, so filler averages under 3%
_LENGTH_RATIOS = 4  # the shorter side is padded to whole quarters of the longer
_FIRST_FILLER_ID = 2**30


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
            unit = _unit(max(lengths), _FEWEST_VARLEN_UNITS)
            return cls(1, *(one + -one % unit for one in lengths))
        part = _rounded_up(max(lengths)) / _LENGTH_RATIOS
        return cls(_rounded_up(len(batch.source)), *(math.ceil(math.ceil(one / part) * part) for one in lengths))


def _rounded_up(size: int) -> int:
    return size + -size % _unit(size, _FEWEST_UNITS)


def _unit(size: int, fewest: int) -> int:
    """The largest power of two that goes into `size` that many times."""
    return 1 << max((size // fewest).bit_length() - 1, 0)


def padded(batch: Batch, shape: BucketShape) -> Batch:
    """It has the same loss. An added sentence has one source token, and every added label costs nothing.

    A variable-length batch gets sentences of one token, and those of the target need no source.
    """
    rows, length = batch.target.shape

    def grown(tensor: Tensor, columns: int) -> Tensor:
        return F.pad(tensor, (0, columns - tensor.size(1), 0, shape.sentences - rows))

    def lengthened(tensor: Tensor) -> Tensor:
        return F.pad(tensor, (0, shape.sentences * shape.target_length - len(tensor)))

    def filled(ids: Tensor, columns: int) -> Tensor:
        added = torch.arange(_FIRST_FILLER_ID, _FIRST_FILLER_ID + columns - ids.size(1), device=ids.device)
        return torch.cat([ids, added[None]], dim=1)

    masked, places = filled if batch.is_varlen else grown, batch.label_positions
    source_mask = masked(batch.source_mask, shape.source_length)
    if not batch.is_varlen:
        source_mask[:, 0].fill_(True)
    return replace(
        batch,
        source=grown(batch.source, shape.source_length),
        source_mask=source_mask,
        target=grown(batch.target, shape.target_length),
        target_mask=masked(batch.target_mask, shape.target_length),
        label_positions=lengthened(places.add(places // length, alpha=shape.target_length - length)),
        labels=lengthened(batch.labels),
        loss_weights=lengthened(
            torch.ones_like(places, dtype=torch.float32) if batch.loss_weights is None else batch.loss_weights
        ),
    )


PASSES_TO_CAPTURE = 3  # the first measures the memory, and the second sets up its shape
_MOST_GRAPHS = 256
_MOST_MEMORY = 1 / 3  # of what the run can get, for plain steps; graphs need as much again, and some for padding


def is_built_in(model: nn.Module) -> bool:
    return type(model) in (Transformer, UniversalTransformer, LSTM)


def supports_graphs(model: nn.Module, dtype: torch.dtype) -> bool:
    """In fp16, the gradients would be taken before the loss is scaled."""
    return is_built_in(model) and dtype != torch.float16


def graphed_model(model: Model, dtype: torch.dtype, device: torch.device) -> "GraphedModel | None":
    """None where graphs cannot serve."""
    is_suited = supports_graphs(model, dtype)
    if not is_suited and device.type == "cuda":
        log.warning("train.cuda_graphs has no effect on a custom model, or in fp16.")
    graphs = graphs_for(model, device, "Training") if is_suited else None
    return GraphedModel(model, graphs) if graphs else None


class GraphedModel(nn.Module):
    """Stands in for the model. A replay does the backward pass too, and autograd only hands out its gradients.

    The optimizer has a graph of its own, which serves every shape, and leaves room for accumulation and DDP.
    """

    def __init__(self, model: Model, graphs: Graphs) -> None:
        super().__init__()
        self.model, self._passes = model, _BothPasses(model)
        self._graphs: Graphs | None = graphs
        self._seen: set[tuple[BucketShape, float]] = set()
        self._captured: dict[tuple[BucketShape, float], tuple[Batch, Work]] = {}
        self._step: Work | None = None
        self._calls, self._has_stepped = 0, False
        self.graph_padding = 0  # positions that it has added to batches

    def forward(self, batch: Batch, label_smoothing: float) -> Loss:
        self._calls += 1
        if self._calls == 1 and self._graphs:
            torch.cuda.reset_peak_memory_stats(batch.source.device)
        if self._calls == 2 and _is_short_of_memory(batch.source.device):  # a run starts with its largest batch
            self._give_up()
        outputs = self._outputs(batch, label_smoothing) if self._graphs and self._calls > 1 else None
        if outputs is None:
            return self.model(batch, label_smoothing)
        total, *metrics = outputs
        total = _WithGradients.apply(total, self._passes.gradients, *self._passes.aliases)
        return Loss(total, dict(zip(self._passes.metrics, metrics, strict=True)))

    def _outputs(self, batch: Batch, label_smoothing: float) -> Sequence[Tensor] | None:
        key = (shape := BucketShape.for_batch(batch)), label_smoothing
        if key not in self._captured and len(self._captured) == _MOST_GRAPHS:
            return None
        self.graph_padding += shape.positions - batch.padded_tokens
        batch = padded(batch, shape)
        if key not in self._seen:  # libraries set themselves up for a shape, which a capture would not allow
            self._seen.add(key)
            return self._passes(batch, label_smoothing)
        if key not in self._captured:
            assert self._graphs
            if torch.cuda.mem_get_info(device := batch.source.device)[0] < torch.cuda.max_memory_allocated(device):
                torch.cuda.empty_cache()  # a capture cannot take back what plain steps have left there
            if not (replay := self._graphs.capture(lambda: self._passes(batch, label_smoothing))):
                self._give_up()
                torch.clear_autocast_cache()  # the capture's casts never ran
                return None
            self._captured[key] = batch, replay
        inputs, replay = self._captured[key]
        for name, tensor in vars(batch).items():
            if isinstance(tensor, Tensor):
                getattr(inputs, name).copy_(tensor)
        return replay()

    def step(self, optimize: Callable[[bool], Tensor]) -> Tensor:
        """`optimize` updates the weights from their gradients, and is told whether it is being captured."""
        weights, buffers = list(self._passes.aliases), self._passes.gradients
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        is_whole = len(gradients) == len(weights)
        if not (self._graphs and buffers and is_whole and self._has_stepped):
            self._has_stepped |= is_whole  # state that the optimizer made in a graph would be reset by each replay
            return optimize(False)
        torch._foreach_copy_(buffers, gradients)
        if not self._step:
            _set_gradients(weights, buffers)
            self._step = self._graphs.capture(lambda: [optimize(True)])
        if self._step:
            return self._step()[0]
        self._give_up()
        _set_gradients(weights, gradients)
        return optimize(False)

    def reset(self, is_usable: bool = True) -> None:
        """Forget the graphs so far, and their memory."""
        if self._graphs:
            self._graphs.release()
        self._graphs = self._graphs if is_usable else None
        self._seen, self._captured, self._step, self._calls = set(), {}, None, 0
        self._passes.gradients = []

    def _give_up(self) -> None:
        if self._graphs and not self._graphs.has_failed:  # a failure has had its own warning
            log.warning(
                "Training goes on without CUDA graphs, for lack of memory; lower train.micro_batch_tokens.",
                extra=ANY_RANK,
            )
        self.reset(is_usable=False)


def _set_gradients(weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient


def _is_short_of_memory(device: torch.device) -> bool:
    within_reach = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)  # others may hold the rest
    return torch.cuda.max_memory_allocated(device) > _MOST_MEMORY * within_reach


class _BothPasses:
    """They see the weights through aliases, since DDP ties the real ones' gradients to a stream that cannot capture."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.aliases = {weight: nn.Parameter(weight.detach()) for weight in model.parameters() if weight.requires_grad}
        self.gradients: list[Tensor] = []  # the latest, in the same memory for every graph
        self.metrics: list[str] = []

    def __call__(self, batch: Batch, label_smoothing: float) -> list[Tensor]:
        """The loss, and then the metrics."""
        with _substituted(self._model, self.aliases):
            total, metrics = self._model(batch, label_smoothing)
            with torch.autocast(total.device.type, enabled=False):
                gradients = torch.autograd.grad(total, list(self.aliases.values()), materialize_grads=True)
        self.gradients = self.gradients or [torch.empty_like(weight) for weight in self.aliases]
        torch._foreach_copy_(self.gradients, [gradient.contiguous() for gradient in gradients])
        self.metrics = list(metrics)
        return [output.detach() for output in (total, *metrics.values())]


@contextmanager
def _substituted(model: Model, others: dict[nn.Parameter, nn.Parameter]) -> Iterator[None]:
    """torch's `functional_call` does not restore a module that has two names, as a joint embedding does."""
    places = [(module, *named) for module in model.modules() for named in module.named_parameters(recurse=False)]
    try:
        for module, name, weight in places:
            setattr(module, name, others.get(weight, weight))
        yield
    finally:
        for module, name, weight in places:
            setattr(module, name, weight)


class _WithGradients(torch.autograd.Function):
    """Its backward pass must come before the next batch's forward pass, which overwrites the gradients."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return total.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, scale)
