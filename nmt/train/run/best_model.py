"""The model in a run's folder: the best validated weights, or the latest before the first validation.

The weights file stores its own scores, so only better weights replace it, whatever happens to the checkpoints.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nmt.errors import DamagedFileError
from nmt.formats.checkpoints import Checkpoint
from nmt.formats.model_folder import WEIGHTS, ModelSpec, save_spec
from nmt.io.migrations import migrate_best_entry
from nmt.io.tensors import load_tensors, write_tensors
from nmt.log import format_table, log
from nmt.train.hooks.metric import ValidMetric
from nmt.train.run.early_stopping import Entry, is_better
from nmt.train.run.folder import RunFolder
from nmt.train.validation import THRESHOLD, labeled_scores


def saved_entry(folder: RunFolder) -> Entry | None:
    """Return the scores stored in the weights file, or None if an older release wrote it."""
    _, header = load_tensors(folder.path / WEIGHTS, "the best checkpoint that is left takes its place")
    return header.get("validation")


def restore_weights(folder: RunFolder, metric: ValidMetric) -> Entry | None:
    """Restore damaged or missing weights from the best intact checkpoint. Return the weights file's entry."""
    try:
        return saved_entry(folder)
    except DamagedFileError as error:
        log.warning(f"{error}.")
        best = None
        for path in folder.checkpoints.paths():
            try:
                checkpoint = folder.checkpoints.read(path)
                best = checkpoint if best is None or is_better(_entry_of(checkpoint), _entry_of(best), metric) else best
            except DamagedFileError:
                log.warning(f"{path} is damaged too.")
        if best:
            _write_weights(folder, best)
        return _entry_of(best) if best else None


class BestModel:
    def __init__(self, folder: RunFolder, spec: ModelSpec, metric: ValidMetric) -> None:
        self._folder, self._spec, self._metric = folder, spec, metric
        self.entry: Entry | None = None

    def step_after(self, new: Checkpoint) -> int:
        """Return the step of the weights that the folder will hold after `offer(new)`."""
        return int((self.entry if self.entry and not self._is_better(new) else _entry_of(new))["step"])

    def offer(self, new: Checkpoint) -> None:
        if self._is_better(new):
            _write_weights(self._folder, new)
            self.entry = _entry_of(new)
            self.save_spec()

    def recover(self) -> None:
        """Bring the model up to date with the checkpoints, after a kill, a deletion or damage."""
        latest = self._folder.checkpoints.read()
        if not (entry := restore_weights(self._folder, self._metric)):
            validations = [event for event in self._folder.events() if event["event"] == "valid"]
            entry = migrate_best_entry(latest.state["standings"]["history"], validations)
        self.entry = entry or _entry_of(latest)
        self.offer(latest)
        if not self._folder.has_model:
            self.save_spec()

    def save_spec(self) -> None:
        """Save config.json, with the code's digest and the threshold from the weights' validation."""
        entry = self.entry or {}
        usage = replace(self._spec.usage, min_confidence=entry.get(THRESHOLD, 0.0))
        save_spec(self._folder.path, replace(self._spec, usage=usage, code_digest=entry.get("code_digest")))

    def _is_better(self, new: Checkpoint) -> bool:
        return self.entry is None or is_better(_entry_of(new), self.entry, self._metric)


def _entry_of(checkpoint: Checkpoint) -> Entry:
    step, history = checkpoint.state["clock"]["step"], checkpoint.state["standings"]["history"]
    entry = next((entry for entry in history if entry["step"] == step), {"step": step})
    return entry | {"code_digest": checkpoint.identity["code_digest"]}


def _write_weights(folder: RunFolder, checkpoint: Checkpoint) -> None:
    folder.check_lock()
    write_tensors(folder.path / WEIGHTS, checkpoint.weights, {"validation": _entry_of(checkpoint)})


def score_table(outs: Mapping[str, Path]) -> str:
    """Format a sweep's results: a row per job, with the validation scores of its best model."""
    return format_table([{"job": job, **_cells(RunFolder(out))} for job, out in outs.items()])


def _cells(folder: RunFolder) -> dict[str, str]:
    entry = (folder.has_model and saved_entry(folder)) or {}
    cells = {"step": str(entry["step"]), "loss": f"{entry['loss']:.3f}"} if "loss" in entry else {}
    for valid_set in dict.fromkeys(key.rpartition("/")[0] for key in entry):
        cells |= {f"{valid_set} {label}".strip(): text for label, text in labeled_scores(entry, valid_set).items()}
    return cells
