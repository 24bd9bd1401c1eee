"""The model in a run's folder: the best validated weights, or the latest until there are any.

The weights' file records their own scores. So they give way only to better ones, whatever becomes of the checkpoints.
"""

from typing import Any

from nmt.errors import DamagedFileError
from nmt.log import log
from nmt.models.folder import WEIGHTS, ModelSpec, save_model, save_spec
from nmt.models.tensor_files import load_tensors
from nmt.train.run_folder import RunFolder
from nmt.train.standings import Entry, beats


def saved_entry(folder: RunFolder) -> Entry | None:
    """What the weights' file records. None for a file from before it did."""
    _, header = load_tensors(folder.path / WEIGHTS, "the best checkpoint that is left takes its place")
    return header.get("validation")


class BestModel:
    def __init__(self, folder: RunFolder, spec: ModelSpec, metric: str) -> None:
        self._folder, self._spec, self._metric = folder, spec, metric
        self.entry: Entry | None = None

    def step_after(self, state: dict[str, Any]) -> int:
        """Whose weights the folder will hold, once this checkpoint's state has been offered."""
        return int(self.entry["step"] if self.entry and not self._is_better(state) else state["clock"]["step"])

    def offer(self, state: dict[str, Any]) -> None:
        if self._is_better(state):
            weights, entry = state["updater"]["weights"] | state.get("average", {}).get("means", {}), _entry_of(state)
            self._folder.check_claim()
            save_model(self._folder.path, self._spec, weights, {"validation": entry})
            self.entry = entry

    def recover(self) -> None:
        """Bring the folder up to date with its checkpoints, after a kill, a deletion or damage."""
        checkpoints = self._folder.checkpoints
        latest = checkpoints.read().state
        try:
            self.entry = saved_entry(self._folder) or self._logged_entry(latest)
        except DamagedFileError as error:
            log.warning(f"{error}.")
            self.entry = None
            for path in checkpoints.paths()[:-1]:
                try:
                    self.offer(checkpoints.read(path).state)
                except DamagedFileError:
                    log.warning(f"{path} is damaged too.")
        self.offer(latest)
        if not self._folder.has_model:
            save_spec(self._folder.path, self._spec)

    def _is_better(self, state: dict[str, Any]) -> bool:
        return self.entry is None or beats(_entry_of(state), self.entry, self._metric)

    def _logged_entry(self, state: dict[str, Any]) -> Entry:
        """For weights that record nothing. The events may go further than the checkpoints that are left."""
        events = [event | {"loss": event["valid_loss"]} for event in self._folder.events() if event.get("best")]
        bests = [entry for entry in state["standings"]["history"] if entry["is_best"]] + events
        return max(bests, key=lambda entry: entry["step"], default=_entry_of(state))


def _entry_of(state: dict[str, Any]) -> Entry:
    step = state["clock"]["step"]
    return next((entry for entry in state["standings"]["history"] if entry["step"] == step), {"step": step})
