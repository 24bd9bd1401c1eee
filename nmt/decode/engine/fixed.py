"""Fixed batches, for models without continuous batching: the Universal Transformer, LSTM, ensembles and custom ones.

The batch keeps a `DecodeState`. Sentences leave as they finish, and the next batch starts when all have.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from nmt.decode.engine.cuda_graphs import Work
from nmt.decode.engine.pools import SteppingPool
from nmt.decode.request import Segment
from nmt.models.state import DecodeState

# Every change of shape needs a new CUDA graph. So on a GPU the KV cache grows by 32 positions at a time, and finished
# sentences are dropped only then, and only if they are over a quarter of the batch.
_GPU_GROWTH, _GPU_FINISHED_FRACTION, _GPU_STEPS_BETWEEN_SYNCS = 32, 0.25, 2


class FixedPool(SteppingPool):
    _state: DecodeState | None = None
    _replay: Work | None = None

    def _encode(self, slots: np.ndarray, on_device: Tensor, segments: Sequence[Segment]) -> None:
        self._state = self._replica.start(segments, self.key.width)
        self._rows, self._slots = slots, on_device  # the slot of each of the state's sentences
        self._position = self._reserved = 0

    def _free(self, slots: Sequence[int]) -> None:
        super()._free(slots)
        if not self.running:
            self._state = self._replay = None

    def _advance(self) -> None:
        state = self._state
        assert state
        for _ in range(_GPU_STEPS_BETWEEN_SYNCS if self._replica.is_async else 1):
            if self._position == self._reserved:
                self._reshape(state)
                self._step(state)  # an eager step warms up the state and the libraries
                self._replay = self._graphs.capture(lambda: self._step_in_place(state)) if self._graphs else None
            elif self._replay:
                self._replay()
                state.count_replay()
            else:
                self._step(state)
            self._position, self._steps = self._position + 1, self._steps + 1

    def _reshape(self, state: DecodeState) -> None:
        growth, min_fraction = (_GPU_GROWTH, _GPU_FINISHED_FRACTION) if self._replica.is_async else (1, 0.0)
        if 1 - len(self.running) / len(self._rows) > min_fraction:
            order = state.drop(self._replica.upload(self._admitted_at[self._rows] < 0))
            self._rows, self._slots = self._rows[order.cpu().numpy()], self._slots[order]
        self._reserved += growth
        state.reserve(self._reserved)

    def _step(self, state: DecodeState) -> None:
        span, source_span = min(self._reserved, self.key.capacity), state.memory.mask.size(1)
        tokens, slots = self._search.inputs(self._slots, span, source_span)
        hidden = self._replica.model.advance(tokens[:, :, None], state)
        picks, count = self._search.step(hidden[:, :, 0], state.memory, slots, state)
        if self.key.width > 1:
            state.reorder(picks // count)

    def _step_in_place(self, state: DecodeState) -> None:
        """Keep the state at fixed addresses, for a graph. Stepping a fork means a failed capture changes nothing."""
        self._step(fork := state.fork())
        for old, new in zip(state.step_tensors(), fork.step_tensors(), strict=True):
            if new is not old:
                old.copy_(new)
