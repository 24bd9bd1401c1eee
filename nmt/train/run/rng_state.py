"""Saving and restoring torch's RNG state, which dropout uses. Each rank has its own."""

from typing import Any

import numpy as np
import torch

from nmt.parallel.ranks import Ranks


class RNGState:
    """Rank 0 continues from the state after building the model, like a single process. Other ranks are reseeded."""

    def __init__(self, ranks: Ranks, seed: int) -> None:
        self._ranks = ranks
        self._gpu = ranks.device if ranks.device.type == "cuda" else None
        if not ranks.is_main:
            self._reseed([seed])

    def state_dict(self) -> dict[str, Any]:
        """All ranks must call this."""
        local = {"cpu": torch.get_rng_state()} | ({"cuda": torch.cuda.get_rng_state(self._gpu)} if self._gpu else {})
        first, *others = self._ranks.all_gather(local)
        return first | {f"rank{rank}": state for rank, state in enumerate(others, 1)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        local = state if self._ranks.is_main else state.get(f"rank{self._ranks.rank}")
        if local is None:  # a new rank, which must not repeat the numbers that any rank drew at the start
            self._reseed([byte for name in ("cpu", "cuda") if name in state for byte in state[name].tolist()])
            return
        torch.set_rng_state(local["cpu"])
        if self._gpu and "cuda" in local:
            torch.cuda.set_rng_state(local["cuda"], self._gpu)

    def _reseed(self, entropy: list[int]) -> None:
        torch.manual_seed(int(np.random.SeedSequence(entropy, spawn_key=[self._ranks.rank]).generate_state(1)[0]))
