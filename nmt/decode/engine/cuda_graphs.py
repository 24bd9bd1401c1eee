"""CUDA graphs, which launch all the kernels of a step in one call."""

import os
from collections.abc import Callable, Sequence
from threading import Lock

import torch
from torch import Tensor

from nmt.log import ANY_RANK, log
from nmt.models.contract import Model, batches_continuously
from nmt.parallel.devices import is_out_of_memory

Work = Callable[[], Sequence[Tensor]]

_ENV_VAR = "NMT_CUDA_GRAPHS"
_DEVICE_TYPE = "cuda"
_CAPTURE_LOCK = Lock()  # torch allows one capture at a time per process


def graphs_for(model: Model, device: torch.device, job: str = "Decoding") -> "Graphs | None":
    is_enabled = device.type == _DEVICE_TYPE and os.environ.get(_ENV_VAR) != "0"
    return Graphs(device, job) if is_enabled and (model.is_capturable or batches_continuously(model)) else None


class Graphs:
    """The CUDA graphs of one engine or trainer. They share a memory pool, so only a replay's outputs outlive it."""

    def __init__(self, device: torch.device, job: str) -> None:
        self._device, self._job = device, job
        self._stream = torch.cuda.Stream(device)  # the default stream cannot capture
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the memory pool alive between searches
        self.has_failed = False

    def release(self) -> None:
        """Make the next capture start a new memory pool, so that the old one is freed with its graphs."""
        self._latest = None

    def capture(self, work: Callable[[], Sequence[Tensor] | None]) -> Work | None:
        """Capture `work`, running its Python but not its kernels, and return a function that replays it.

        On failure it returns None, and the caller runs eagerly. Running out of memory affects only this capture. Any
        other failure warns once, and turns off later captures.
        """
        if self.has_failed:
            return None
        try:
            with _CAPTURE_LOCK:
                graph, outputs = self._record(work)
        except RuntimeError as error:
            self._latest = None
            _reset_generator(self._device)
            if not is_out_of_memory(error):
                self.has_failed = True
                cause = str(error.__context__ or error).partition("\n")[0]
                log.warning(
                    f"{self._job} goes on without CUDA graphs ({_ENV_VAR}=0), since a capture failed: {cause}",
                    extra=ANY_RANK,
                )
            return None
        self._latest = graph

        def replay() -> list[Tensor]:
            graph.replay()
            return [output.clone() for output in outputs]  # the next replay overwrites them

        return replay

    def _record(self, work: Callable[[], Sequence[Tensor] | None]) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
        """Like `torch.cuda.graph`, without its sync and its emptying of the allocator's cache on every call.

        Only captures may run on our stream. The stream's cuBLAS workspace then lives in the memory pool, where it stays
        valid when torch frees it with the previous graph.
        """
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else None
        if pool is None:
            torch.cuda.empty_cache()  # a new pool cannot take cached memory, and a capture cannot free any
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            with torch.inference_mode(False):  # it creates tensors that the process's other graphs write to
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = work() or ()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph, outputs


def _reset_generator(device: torch.device) -> None:
    """A failed capture can leave the RNG in a state where it raises outside a capture."""
    for generator in torch.cuda.default_generators[device.index :][:1]:
        generator.graphsafe_set_state(generator.clone_state())
