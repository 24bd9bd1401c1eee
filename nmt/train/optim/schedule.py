"""A run's progress through its budget, and the learning rate schedule."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from nmt.train.config import LoopConfig
from nmt.train.optim.config import OptimizerConfig

_DEFAULT_STEPS, _DEFAULT_EPOCHS = 100_000, 30
_WARMUP_FRACTION, _MAX_WARMUP = 0.2, 4000


@dataclass
class Progress:
    """How far a run has come. The field names are stored in checkpoints."""

    step: int = 0
    epochs: float = 0.0
    seconds: float = 0.0

    def budget_used(self, budget: LoopConfig) -> float:
        """Return the fraction used of whichever limit is nearest. The run ends at 1."""
        limits = [budget.max_steps, budget.max_epochs, budget.max_minutes]
        if not any(limits):
            limits = [_DEFAULT_STEPS, _DEFAULT_EPOCHS, None]
        used = (self.step, self.epochs, self.seconds / 60)
        return max(amount / limit for amount, limit in zip(used, limits, strict=True) if limit)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.epochs, self.seconds = state["step"], state["epochs"], state["seconds"]


def lr_factor(config: OptimizerConfig, step: int, budget_used: float) -> float:
    """Return the fraction of the peak learning rate for update `step`, counted from 1, which ends at `budget_used`."""
    total = step / min(budget_used, 1) if budget_used else math.inf  # the run's total steps, extrapolated
    warmup = max(min(_WARMUP_FRACTION * total, _MAX_WARMUP) if config.warmup_steps is None else config.warmup_steps, 1)
    if step <= warmup:
        return step / warmup
    if config.schedule == "constant":
        return 1.0
    if config.schedule == "inverse_sqrt":
        return math.sqrt(warmup / step)
    return 1 - (step - warmup) / (total - warmup + 1)
