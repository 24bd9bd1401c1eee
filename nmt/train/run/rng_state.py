"""torch's generators, which dropout draws from. Each rank has its own."""

from typing import Any

import numpy as np
import torch

from nmt.parallel.ranks import Ranks


class RNGState:
    """The first rank goes on from where building the model left the seed, as a lone process does."""

    def __init__(self, ranks: Ranks, seed: int) -> None:
        self._ranks = ranks
        self._gpu = ranks.device if ranks.device.type == "cuda" else None
        if not ranks.is_main:
            self._branch([seed])

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it."""
        own = {"cpu": torch.get_rng_state()} | ({"cuda": torch.cuda.get_rng_state(self._gpu)} if self._gpu else {})
        first, *others = self._ranks.all_gather(own)
        return first | {f"rank{index}": state for index, state in enumerate(others, 1)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = state if self._ranks.is_main else state.get(f"rank{self._ranks.rank}")
        if own is None:  # the run has gained ranks; they must not repeat what any rank drew at its start
            self._branch([byte for name in ("cpu", "cuda") if name in state for byte in state[name].tolist()])
            return
        torch.set_rng_state(own["cpu"])
        if self._gpu and "cuda" in own:
            torch.cuda.set_rng_state(own["cuda"], self._gpu)

    def _branch(self, entropy: list[int]) -> None:
        torch.manual_seed(int(np.random.SeedSequence(entropy, spawn_key=[self._ranks.rank]).generate_state(1)[0]))
