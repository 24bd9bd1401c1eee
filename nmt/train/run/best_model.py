"""The model in a run's folder: the best validated weights, or the latest until there are any.

The weights' file records their own scores. So they give way only to better ones, whatever becomes of the checkpoints.

The validations so far: when the next is due, which was best, and whether patience has run out.

The scores of a sweep's runs, side by side.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nmt.errors import DamagedFileError
from nmt.formats.checkpoints import Checkpoint
from nmt.formats.model_folder import WEIGHTS, ModelSpec, save_spec
from nmt.io.tensors import load_tensors, write_tensors
from nmt.log import log
from nmt.train.config import LoopConfig
from nmt.train.optim.schedule import Progress
from nmt.train.run.folder import RunFolder
from nmt.train.validation import LABELS, ValidationResult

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


class ValidationHistory:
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

    def add(self, step: int, epochs: float, result: ValidationResult, margin: float = 0) -> bool:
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

    def is_over(self, clock: Progress) -> bool:
        """Whether the run may take no further step."""
        return clock.budget_used(self._config) >= 1 or self.is_out_of_patience

    def has_finished(self, clock: Progress) -> bool:
        return self.is_over(clock) and bool(self.at(clock.step))

    @property
    def is_out_of_patience(self) -> bool:
        patience = self._config.patience
        return 0 < patience < len(self._history) and not any(entry["is_best"] for entry in self._history[-patience:])

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = state["history"]


def saved_entry(folder: RunFolder) -> Entry | None:
    """What the weights' file records. None for a file from before it did."""
    _, header = load_tensors(folder.path / WEIGHTS, "the best checkpoint that is left takes its place")
    return header.get("validation")


def restore_weights(folder: RunFolder, metric: str) -> Entry | None:
    """If they are damaged or missing, from the best checkpoint that is sound. Returns what their file then records."""
    try:
        return saved_entry(folder)
    except DamagedFileError as error:
        log.warning(f"{error}.")
        best = None
        for path in folder.checkpoints.paths():
            try:
                one = folder.checkpoints.read(path)
                best = one if best is None or beats(_entry_of(one), _entry_of(best), metric) else best
            except DamagedFileError:
                log.warning(f"{path} is damaged too.")
        if best:
            _write_weights(folder, best)
        return _entry_of(best) if best else None


class BestModel:
    def __init__(self, folder: RunFolder, spec: ModelSpec, metric: str) -> None:
        self._folder, self._spec, self._metric = folder, spec, metric
        self.entry: Entry | None = None

    def step_after(self, new: Checkpoint) -> int:
        """Whose weights the folder will hold, once this one has been offered."""
        return int((self.entry if self.entry and not self._is_better(new) else _entry_of(new))["step"])

    def offer(self, new: Checkpoint) -> None:
        if self._is_better(new):
            _write_weights(self._folder, new)
            self.entry = _entry_of(new)
            self.save_spec()

    def recover(self) -> None:
        """Bring the folder up to date with its checkpoints, after a kill, a deletion or damage."""
        latest = self._folder.checkpoints.read()
        self.entry = restore_weights(self._folder, self._metric) or self._logged_entry(latest)
        self.offer(latest)
        if not self._folder.has_model:
            self.save_spec()

    def save_spec(self) -> None:
        """With the digest of the code that the weights were validated with, which may not be today's."""
        save_spec(self._folder.path, replace(self._spec, code_digest=(self.entry or {}).get("code_digest")))

    def _is_better(self, new: Checkpoint) -> bool:
        return self.entry is None or beats(_entry_of(new), self.entry, self._metric)

    def _logged_entry(self, latest: Checkpoint) -> Entry:
        """For weights that record nothing. The events may go further than the checkpoints that are left."""
        events = [event | {"loss": event["valid_loss"]} for event in self._folder.events() if event.get("best")]
        bests = [entry for entry in latest.state["standings"]["history"] if entry["is_best"]] + events
        return max(bests, key=lambda entry: entry["step"], default=_entry_of(latest))


def _entry_of(checkpoint: Checkpoint) -> Entry:
    step, history = checkpoint.state["clock"]["step"], checkpoint.state["standings"]["history"]
    entry = next((entry for entry in history if entry["step"] == step), {"step": step})
    return entry | {"code_digest": checkpoint.identity.get("code_digest")}


def _write_weights(folder: RunFolder, checkpoint: Checkpoint) -> None:
    weights = checkpoint.state["updater"]["weights"] | checkpoint.state.get("average", {}).get("means", {})
    folder.check_lock()
    write_tensors(folder.path / WEIGHTS, weights, {"validation": _entry_of(checkpoint)})


def score_table(outs: Mapping[str, Path]) -> str:
    """A row for each job, with the validation of the model that its folder holds."""
    rows = [{"job": job, **_cells(RunFolder(out))} for job, out in outs.items()]
    heads = {head: head for row in rows for head in row}
    table = [[row.get(head, "-") for head in heads] for row in (heads, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join("  ".join([job.ljust(first), *map(str.rjust, cells, widths)]) for job, *cells in table)


def _cells(folder: RunFolder) -> dict[str, str]:
    entry = (folder.has_model and saved_entry(folder)) or {}
    cells = {"step": str(entry["step"]), "loss": f"{entry['loss']:.3f}"} if "loss" in entry else {}
    for key, value in entry.items():
        valid_set, _, score = key.rpartition("/")
        if score in LABELS:
            cells[f"{valid_set} {LABELS[score]}".strip()] = f"{value:.2f}"
    return cells
