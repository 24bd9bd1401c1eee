"""The validations so far: when the next is due, which was best, and whether patience has run out."""

from typing import Any

from nmt.train.config import LoopConfig
from nmt.train.schedule import Clock
from nmt.train.validation import Validation

Entry = dict[str, Any]  # a step, and its loss and scores if it was validated

_FEWEST_STEPS_APART, _MOST_STEPS_APART = 200, 5000


def beats(entry: Entry, best: Entry, metric: str) -> bool:
    """A tie, as at the start of a run, is settled by the loss. Weights that were never validated lose."""
    if "loss" not in entry or "loss" not in best:
        return "loss" in entry or ("loss" not in best and entry["step"] > best["step"])
    # Either may lack the metric, if that was changed when the run resumed.
    margin = max(entry.get("margin", 0), best.get("margin", 0))
    if metric != "loss" and metric in entry and metric in best and abs(entry[metric] - best[metric]) > margin:
        return bool(entry[metric] > best[metric])
    return bool(entry["loss"] < best["loss"])


class Standings:
    def __init__(self, config: LoopConfig) -> None:
        self._config = config
        self._history: list[Entry] = []

    def is_due(self, step: int, epochs: float) -> bool:
        if self._config.valid_every:
            return step % self._config.valid_every == 0
        last = self._history[-1] if self._history else {"step": 0, "epochs": 0}
        steps_apart = step - last["step"]
        has_ended_epoch = int(epochs) > int(last["epochs"])
        return steps_apart >= (_FEWEST_STEPS_APART if has_ended_epoch else _MOST_STEPS_APART)

    def add(self, step: int, epochs: float, result: Validation, margin: float = 0) -> bool:
        """Returns whether this is the best so far. A score within `margin` of its own will count as a tie."""
        entry: Entry = {"step": step, "epochs": epochs, "loss": result.loss, **result.scores(), **result.set_scores()}
        entry |= {"margin": margin} if margin else {}
        entry["is_best"] = is_best = self.best is None or beats(entry, self.best, self._config.valid_metric)
        self._history.append(entry)
        return is_best

    @property
    def best(self) -> Entry | None:
        return next((entry for entry in reversed(self._history) if entry["is_best"]), None)

    def at(self, step: int) -> Entry | None:
        return next((entry for entry in self._history if entry["step"] == step), None)

    def is_over(self, clock: Clock) -> bool:
        """Whether the run may take no further step."""
        return clock.spent(self._config) >= 1 or self.is_out_of_patience

    def has_finished(self, clock: Clock) -> bool:
        return self.is_over(clock) and bool(self.at(clock.step))

    @property
    def is_out_of_patience(self) -> bool:
        patience = self._config.patience
        return 0 < patience < len(self._history) and not any(entry["is_best"] for entry in self._history[-patience:])

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = state["history"]
