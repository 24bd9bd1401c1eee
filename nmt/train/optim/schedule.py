"""How much of the budget is spent, and the learning rate that follows from it."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from nmt.train.config import LoopConfig
from nmt.train.optim.config import OptimizerConfig

_DEFAULT_STEPS, _DEFAULT_EPOCHS = 100_000, 30
_WARMUP_SHARE, _LONGEST_WARMUP = 0.2, 4000


@dataclass
class Progress:
    """How far a run has come."""

    step: int = 0
    epochs: float = 0.0
    seconds: float = 0.0

    def budget_used(self, budget: LoopConfig) -> float:
        """The used share of whichever limit is nearest. The run ends at 1."""
        limits = [budget.max_steps, budget.max_epochs, budget.max_minutes]
        if not any(limits):
            limits = [_DEFAULT_STEPS, _DEFAULT_EPOCHS, None]
        used = (self.step, self.epochs, self.seconds / 60)
        return max(amount / limit for amount, limit in zip(used, limits, strict=True) if limit)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.epochs, self.seconds = state["step"], state["epochs"], state["seconds"]


def lr_factor(config: OptimizerConfig, step: int, spent: float) -> float:
    """The share of the peak rate for update `step`, counted from 1, which brings the budget to `spent`."""
    total = step / min(spent, 1) if spent else math.inf  # steps in the whole run, at the pace so far
    warmup = max(min(_WARMUP_SHARE * total, _LONGEST_WARMUP) if config.warmup_steps is None else config.warmup_steps, 1)
    if step <= warmup:
        return step / warmup
    if config.schedule == "constant":
        return 1.0
    if config.schedule == "inverse_sqrt":
        return math.sqrt(warmup / step)
    return 1 - (step - warmup) / (total - warmup + 1)
