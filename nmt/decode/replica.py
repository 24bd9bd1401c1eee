"""A model on its device, with asynchronous copies to and from the host."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmt.data.store import Sentences
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.decode.engine.encoder_copies import EncoderCopies
from nmt.decode.request import MIN_CAPACITY, PoolKey, Segment
from nmt.models.contract import Model, batches_continuously
from nmt.models.state import DecodeState, Memory
from nmt.models.transformer import Transformer


class Limits(NamedTuple):
    """Default batch sizes for a type of device. The engine lowers them if memory is short."""

    hypotheses: int
    sentences: int
    encoder_tokens: int  # padded tokens per encoder call, in continuous batching
    batch_tokens: int  # padded tokens in a fixed batch
    padding: int = 32  # tokens per encoder call. Beyond it, another call is cheaper.
    refill: float = 1 / 16  # the fraction of slots that must be free for a refill, so that the encoder gets a batch
    drafts_per_core: int | None = 4  # more sentences keep a CPU busy, so greedy search is faster; None on a GPU

    def slots(self, key: PoolKey) -> int:
        hypotheses = self.hypotheses * MIN_CAPACITY // key.capacity
        return key.batch_size or max(min(self.sentences, hypotheses // key.width), 1)


# CORE_LIMITS is for one engine per core: a core gains nothing from larger batches, and small ones balance better.
CORE_LIMITS, CPU_LIMITS = Limits(128, 64, 4096, 4096), Limits(1024, 1024, 4096, 4096)
GPU_LIMITS = Limits(8192, 8192, 16_384, 131_072, padding=8192, drafts_per_core=None)
_CORE_LIMITS_WEIGHTS, _MAX_SCALE = 2**25, 8  # the size of a model from which CORE_LIMITS apply unscaled


def can_share(model: Model) -> bool:
    """Whether several engines can decode with the model at once. `EncoderCopies` guards a user's encoder."""
    return model.is_thread_safe or batches_continuously(model)


def limits_for(device: torch.device, models: Sequence[Model], target: Vocabulary) -> Limits:
    """`models` are an ensemble's members, or one model."""
    if device.type == "cuda" or not all(map(can_share, models)):
        return GPU_LIMITS if device.type == "cuda" else CPU_LIMITS
    if len(models) > 1 or not isinstance(model := models[0], Transformer):
        return CORE_LIMITS
    # A small model's step would be mostly Python, which also holds the GIL, so it gets larger batches.
    weights = model.config.min_parameters() + model.config.width * target.size
    scale, limits = min(max(_CORE_LIMITS_WEIGHTS // weights, 1), _MAX_SCALE), CORE_LIMITS
    return limits._replace(
        hypotheses=min(limits.hypotheses * scale, limits.sentences * _MAX_SCALE),
        sentences=limits.sentences * scale,
        padding=limits.padding * scale,
        refill=limits.refill * scale,
    )


class Replica:
    def __init__(
        self, model: Model, sources: Sequence[Vocabulary], target: Vocabulary, precision: str = "fp32"
    ) -> None:
        """`sources` has one vocabulary, or one for each member of an ensemble whose members differ in it."""
        self.model, self.sources, self.target, self.precision = model.eval(), sources, target, precision
        self.device, self.backend = next(model.parameters()).device, model.head.backend
        self.is_shareable = can_share(model) and self.device.type == "cpu"
        self.supports_trees = model.supports_trees
        self.limits = limits_for(self.device, [model], target)
        self._copies = None if model.is_thread_safe else EncoderCopies(model)
        self.is_async = self.device.type != "cpu"  # the host runs ahead of the device
        self._side_stream = torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None

    def encode(self, *sides: Sequence[Sequence[int]]) -> Memory:
        """Encode a batch. Each of `sides` has it in the ids of one of `sources`."""
        rows = np.arange(len(sides[0]))
        padded = (Sentences.from_ids(*side).padded(rows) for side in zip(sides, self.sources, strict=True))
        first, *others = (tuple(map(self.upload, arrays)) for arrays in padded)
        arguments: Sequence[Any] = (*first, *others)  # only an ensemble takes others
        with self._copies.borrow() if self._copies else nullcontext(self.model) as model:
            return model.encode(*arguments)

    def encode_segments(self, segments: Sequence[Segment]) -> Memory:
        others = zip(*(segment.other_sources for segment in segments), strict=True)
        return self.encode([segment.source for segment in segments], *others)

    def prompt(self, segment: Segment) -> tuple[int, ...]:
        """The decoder's BOS, and any forced BOS."""
        return self.target.decoder_prompt(segment.options.language)

    def start(self, segments: Sequence[Segment], width: int) -> DecodeState:
        state = self.model.start(self.encode_segments(segments), width)
        state.use_backend(self.backend)
        return state

    def upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self._side_stream else tensor.to(self.device)

    def download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Queue a copy to the host, and return a function that waits for it, but not for later work."""
        copy = tensor.to("cpu", non_blocking=True, copy=self.is_async)
        if not self._side_stream:
            return copy.numpy
        event = torch.cuda.current_stream(self.device).record_event()

        def wait() -> np.ndarray:
            event.synchronize()
            return copy.numpy()

        return wait

    def side_stream(self) -> AbstractContextManager[Any]:
        """Use a second CUDA stream, to read finished slots without waiting for the queued steps."""
        return torch.cuda.stream(self._side_stream) if self._side_stream else nullcontext()
