"""The model in a run's folder: the best validated weights, or the latest until there are any.

The weights' file records their own scores. So they give way only to better ones, whatever becomes of the checkpoints.
"""

from dataclasses import replace

from nmt.errors import DamagedFileError
from nmt.log import log
from nmt.models.checkpoints import Checkpoint
from nmt.models.folder import WEIGHTS, ModelSpec, save_spec
from nmt.models.tensor_files import load_tensors, write_tensors
from nmt.train.run_folder import RunFolder
from nmt.train.standings import Entry, beats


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
    folder.check_claim()
    write_tensors(folder.path / WEIGHTS, weights, {"validation": _entry_of(checkpoint)})
