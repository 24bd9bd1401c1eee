"""A moving average of the weights, which is validated and published in their place."""

from typing import Any

import torch
from torch import Tensor

from nmt.models.contract import Model
from nmt.models.weights import distinct_weights

_WARMUP = 8  # at first update t counts as t to about this power, so the average spans the last tenth of the updates
_MOST_KEPT = 0.99  # a pass over the weights waits until the updates since the last one have earned 1% of the average


class EMA:
    """Every rank keeps the same one. It follows the updates as the host counts them, so it never waits for a GPU.

    A skipped update leaves the weights as they were, and they count once more. A new `decay` acts from the next update,
    so a resumed run first publishes the weights that its checkpoint validated, whichever kind those were.
    """

    def __init__(self, model: Model, decay: float) -> None:
        self._decay = decay
        state = model.state_dict(keep_vars=True)
        self._trained = {name: state[name] for name in distinct_weights(model) if state[name].requires_grad}
        self.means: dict[str, Tensor] = {}  # of the weights that learn; empty while there is no average
        self._updates = 0
        self._kept = 1.0  # the product of the decays since the last pass

    @property
    def needs_allocation(self) -> bool:
        return bool(self._decay) and not self.means

    @torch.no_grad()
    def update(self) -> None:
        if not self._decay:
            self.load_state_dict({})
            return
        self._kept *= min(self._decay, self._updates / (self._updates + 1 + _WARMUP))
        self._updates += 1
        if self._kept > _MOST_KEPT:
            return
        if self.means:
            torch._foreach_lerp_(list(self.means.values()), list(self._trained.values()), 1 - self._kept)
        else:
            self.means = {name: weight.clone() for name, weight in self._trained.items()}
        self._kept = 1.0

    def state_dict(self) -> dict[str, Any]:
        return {"means": self.means, "updates": self._updates, "kept": self._kept} if self.means else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.means, self._updates, self._kept = {}, state.get("updates", 0), state.get("kept", 1.0)
        if state:  # a custom model may have frozen or thawed some weights since
            for name, weight in self._trained.items():
                self.means[name] = state["means"].get(name, weight).detach().to(weight.device, copy=True)
