"""A model on its device, and how tensors get there and back without a wait."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmt.data.store import Sentences
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.decode.request import MIN_CAPACITY, PoolKey, Segment
from nmt.decode.terms import Rivals
from nmt.models.contract import Model
from nmt.models.state import DecodeState, Memory


class Limits(NamedTuple):
    """The default sizes for a kind of device. Less memory lowers them."""

    hypotheses: int
    sentences: int
    encoder_tokens: int  # padded, in one call of the encoder that refills a pool
    batch_tokens: int  # in a fixed batch

    def slots(self, kind: PoolKey) -> int:
        hypotheses = self.hypotheses * MIN_CAPACITY // kind.capacity
        return kind.batch_size or max(min(self.sentences, hypotheses // kind.width), 1)


# A single core gains nothing from more, and small pools share out evenly.
CORE_LIMITS, CPU_LIMITS = Limits(128, 64, 4096, 4096), Limits(1024, 1024, 4096, 4096)
GPU_LIMITS = Limits(8192, 8192, 16_384, 131_072)


def limits_for(device: torch.device, is_thread_safe: bool) -> Limits:
    return GPU_LIMITS if device.type == "cuda" else CORE_LIMITS if is_thread_safe else CPU_LIMITS


class Replica:
    def __init__(
        self,
        model: Model,
        sources: Sequence[Vocabulary],
        target: Vocabulary,
        precision: str = "fp32",
        is_thread_safe: bool = True,
    ) -> None:
        """`sources` has one vocabulary, or one for each member of an ensemble whose members differ in it."""
        self.model, self.sources, self.target, self.precision = model.eval(), sources, target, precision
        self.device, self.backend = next(model.parameters()).device, model.head.backend
        self.limits, self.rivals = limits_for(self.device, is_thread_safe), Rivals()
        self.is_shareable = is_thread_safe and self.device.type == "cpu"  # between engines
        self.is_async = self.device.type != "cpu"  # the host runs ahead of the device
        self._reader = torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None

    def encode(self, *sides: Sequence[Sequence[int]]) -> Memory:
        """There is a side for each of `sources`."""
        rows = np.arange(len(sides[0]))
        padded = (Sentences.from_ids(*side).padded(rows) for side in zip(sides, self.sources, strict=True))
        first, *others = (tuple(map(self.upload, arrays)) for arrays in padded)
        arguments: Sequence[Any] = (*first, *others)  # only an ensemble takes others
        return self.model.encode(*arguments)

    def encode_segments(self, segments: Sequence[Segment]) -> Memory:
        others = zip(*(segment.other_sources for segment in segments), strict=True)
        return self.encode([segment.source for segment in segments], *others)

    def start(self, segments: Sequence[Segment], width: int) -> DecodeState:
        state = self.model.start(self.encode_segments(segments), width)
        state.use_backend(self.backend)
        return state

    def upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self._reader else tensor.to(self.device)

    def download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Queues a copy behind the work so far. Returns what waits for that copy alone."""
        copy = tensor.to("cpu", non_blocking=True, copy=self.is_async)
        if not self._reader:
            return copy.numpy
        event = torch.cuda.current_stream(self.device).record_event()

        def wait() -> np.ndarray:
            event.synchronize()
            return copy.numpy()

        return wait

    def beside_queued_work(self) -> AbstractContextManager[Any]:
        """For reading what is known to be final."""
        return torch.cuda.stream(self._reader) if self._reader else nullcontext()
