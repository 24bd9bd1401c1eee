"""EMA: an exponential moving average of the weights, which is validated and saved in their place."""

from typing import Any

import torch
from torch import Tensor

from nmt.models.contract import Model
from nmt.models.weights import distinct_weights

_WARMUP = 8  # early on, update t has a weight of about t**8, so the EMA spans the last tenth of the updates
_MAX_PENDING_DECAY = 0.99  # skip the pass over the weights until it would change the EMA by 1%


class EMA:
    """All ranks keep the same EMA. It counts updates on the host, so it never waits for a GPU.

    After a skipped update, the unchanged weights count once more. A new `decay` applies from the next update, so a
    resumed run first saves the weights that its checkpoint validated, whether or not those were an EMA.
    """

    def __init__(self, model: Model, decay: float, may_unfreeze: bool = False) -> None:
        self._decay = decay
        state = model.state_dict(keep_vars=True)
        later = {weight for weight in model.parameters() if may_unfreeze and weight.is_floating_point()}
        weights = {name: state[name] for name in distinct_weights(model)}
        self._parameters = {name: weight for name, weight in weights.items() if weight.requires_grad or weight in later}
        self.weights: dict[str, Tensor] = {}  # of the trainable parameters; empty while there is no EMA
        self._updates = 0
        self._pending_decay = 1.0  # the product of the decays since the last pass

    @property
    def needs_allocation(self) -> bool:
        return bool(self._decay) and not self.weights

    @torch.no_grad()
    def update(self) -> None:
        if not self._decay:
            self.load_state_dict({})
            return
        self._pending_decay *= min(self._decay, self._updates / (self._updates + 1 + _WARMUP))
        self._updates += 1
        if self._pending_decay > _MAX_PENDING_DECAY:
            return
        if self.weights:
            torch._foreach_lerp_(list(self.weights.values()), list(self._parameters.values()), 1 - self._pending_decay)
        else:
            self.weights = {name: weight.clone() for name, weight in self._parameters.items()}
        self._pending_decay = 1.0

    def state_dict(self) -> dict[str, Any]:
        return {"means": self.weights, "updates": self._updates, "kept": self._pending_decay} if self.weights else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights, self._updates, self._pending_decay = {}, state.get("updates", 0), state.get("kept", 1.0)
        if state:  # a custom model may have frozen or unfrozen some weights since
            for name, weight in self._parameters.items():
                self.weights[name] = state["means"].get(name, weight).detach().to(weight.device, copy=True)
