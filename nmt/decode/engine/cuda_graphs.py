"""CUDA graphs, which launch all the kernels of a step in one call."""

import os
from collections.abc import Callable, Sequence
from threading import Lock

import torch
from torch import Tensor

from nmt.log import ANY_RANK, log
from nmt.models.contract import Model
from nmt.parallel.devices import is_out_of_memory

Work = Callable[[], Sequence[Tensor]]

SWITCH = "NMT_CUDA_GRAPHS"
_DEVICE_TYPE = "cuda"
_CAPTURING = Lock()  # torch allows a process one capture at a time


def graphs_for(model: Model, device: torch.device, job: str = "Decoding") -> "Graphs | None":
    is_wanted = device.type == _DEVICE_TYPE and model.is_capturable and os.environ.get(SWITCH) != "0"
    return Graphs(device, job) if is_wanted else None


class Graphs:
    """One engine's or trainer's. They share their memory, so a replay keeps nothing but its outputs."""

    def __init__(self, device: torch.device, job: str) -> None:
        self._device, self._job = device, job
        self._stream = torch.cuda.Stream(device)  # the default one cannot capture
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the memory pool alive between searches
        self.has_failed = False

    def release(self) -> None:
        """The next capture starts a new memory pool, so this one ends with its graphs."""
        self._latest = None

    def capture(self, work: Callable[[], Sequence[Tensor] | None]) -> Work | None:
        """Runs `work`'s Python but not its kernels. Returns what runs its kernels but not its Python, if it can."""
        if self.has_failed:
            return None
        try:
            with _CAPTURING:
                graph, outputs = self._record(work)
        except RuntimeError as error:
            self._latest = None
            _mend_generator(self._device)
            if not is_out_of_memory(error):  # that one may pass, and the step may well fit without a pool
                self.has_failed = True
                cause = str(error.__context__ or error).partition("\n")[0]
                log.warning(
                    f"{self._job} goes on without CUDA graphs ({SWITCH}=0), since a capture failed: {cause}",
                    extra=ANY_RANK,
                )
            return None
        self._latest = graph

        def replay() -> list[Tensor]:
            graph.replay()
            return [output.clone() for output in outputs]  # the next replay overwrites them

        return replay

    def _record(self, work: Callable[[], Sequence[Tensor] | None]) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
        """As `torch.cuda.graph` does, but that waits for the GPU and empties the allocator's cache every time.

        Nothing but captures may run on our stream. cuBLAS's workspace for it then lies in the pool, where it stays
        usable when torch frees it along with the graph before.
        """
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else None
        if pool is None:
            torch.cuda.empty_cache()  # a new pool cannot take cached memory, and a capture cannot free any
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            with torch.inference_mode(False):  # it makes tensors that the program's other graphs write to
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = work() or ()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph, outputs


def _mend_generator(device: torch.device) -> None:
    """A capture that fails can leave it refusing to draw outside one."""
    for generator in torch.cuda.default_generators[device.index :][:1]:
        generator.graphsafe_set_state(generator.clone_state())
