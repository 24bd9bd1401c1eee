"""The history of validations: when the next is due, which was best, and early stopping."""

from typing import Any

from nmt.train.config import LoopConfig
from nmt.train.hooks.metric import ValidMetric
from nmt.train.optim.schedule import Progress
from nmt.train.validation import ValidationResult

Entry = dict[str, Any]  # a step, and its loss and scores if it was validated

_MIN_VALID_INTERVAL, _MAX_VALID_INTERVAL = 200, 5000
_NOT_SCORES = ("step", "epochs", "margin", "custom", "is_best")


def is_better(entry: Entry, best: Entry, metric: ValidMetric) -> bool:
    """Compare by `metric`, and break a tie, as at the start of a run, by loss. Unvalidated weights lose."""
    if "loss" not in entry or "loss" not in best:
        return "loss" in entry or ("loss" not in best and entry["step"] > best["step"])
    new, old = metric.merit(entry), metric.merit(best)  # None if train.valid_metric changed on resuming
    if new is not None and old is not None and abs(new - old) > max(entry.get("margin", 0), best.get("margin", 0)):
        return new > old
    return bool(entry["loss"] < best["loss"])


class ValidationHistory:
    def __init__(self, config: LoopConfig, metric: ValidMetric | None = None) -> None:
        """Without `metric`, the config must name a built-in one."""
        self._config, self._metric = config, metric
        self._history: list[Entry] = []

    def is_due(self, step: int, epochs: float) -> bool:
        if self._config.valid_every:
            return step % self._config.valid_every == 0
        last = self._history[-1] if self._history else {"step": 0, "epochs": 0}
        interval = step - last["step"]
        has_ended_epoch = int(epochs) > int(last["epochs"])
        return interval >= (_MIN_VALID_INTERVAL if has_ended_epoch else _MAX_VALID_INTERVAL)

    def add(self, step: int, epochs: float, result: ValidationResult, margin: float = 0) -> bool:
        """Return whether this is the best result so far. Later scores within `margin` of it count as ties."""
        entry: Entry = {"step": step, "epochs": epochs, "loss": result.loss, **result.scores(), **result.set_scores()}
        entry |= {"margin": margin} if margin else {}
        metric = self._metric or ValidMetric.built_in(str(self._config.valid_metric))
        entry |= metric.mark()
        best = next((earlier for earlier in reversed(self._history) if earlier["is_best"]), None)
        entry["is_best"] = is_best = best is None or is_better(entry, best, metric)
        self._history.append(entry)
        return is_best

    def at(self, step: int) -> Entry | None:
        return next((entry for entry in self._history if entry["step"] == step), None)

    def latest(self) -> tuple[dict[str, float], bool]:
        """Return the last validation's scores, named as in metrics.jsonl, and whether it was the best."""
        entry = self._history[-1] if self._history else {}
        scores = {key: value for key, value in entry.items() if key not in _NOT_SCORES}
        return {"valid_loss" if key == "loss" else key: value for key, value in scores.items()}, bool(
            entry.get("is_best")
        )

    def is_over(self, progress: Progress) -> bool:
        """Whether the budget is used up or early stopping has triggered. A final validation may still be due."""
        patience, history = self._config.patience, self._history
        is_out_of_patience = 0 < patience < len(history) and not any(entry["is_best"] for entry in history[-patience:])
        return progress.budget_used(self._config) >= 1 or is_out_of_patience

    def has_finished(self, progress: Progress) -> bool:
        return self.is_over(progress) and bool(self.at(progress.step))

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = state["history"]
