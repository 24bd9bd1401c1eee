"""A plot of a run's loss, score and speed (progress.png), drawn from metrics.jsonl."""

import time
from io import BytesIO
from typing import Any

from nmt.io.files import write_bytes
from nmt.log import log
from nmt.train.run.folder import RunFolder
from nmt.train.validation import LABELS

_REDRAW_SECONDS = 30  # so that drawing takes about 1% of a run at most
_SOFTWARE = "nmt-train"  # in the PNG's metadata
_TRAIN_COLOR, _VALID_COLOR = "#1f77b4", "#d95f02"


class ProgressPlot:
    def __init__(self, folder: RunFolder, metric: str) -> None:
        self._folder, self._score = folder, "bleu" if metric == "loss" else metric
        self._drawn_at, self._has_warned = time.monotonic(), False

    def draw_if_due(self) -> None:
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self.draw()

    def draw(self) -> None:
        path = self._folder.plot
        try:
            self._folder.check_lock()
            events = self._folder.events()
            logs, validations = ([one for one in events if one["event"] == kind] for kind in ("log", "valid"))
            if len(logs) < 2:
                return
            if path.exists() and f"Software\0{_SOFTWARE}".encode() not in path.read_bytes():
                raise FileExistsError("nmt did not make the file that is there")
            write_bytes(path, _render(logs, validations, self._score))
        except Exception as error:  # a failed plot must not end the run
            if not self._has_warned:
                log.warning(f"Cannot draw {path}: {' '.join(str(error).split())[:200] or type(error).__name__}")
            self._has_warned = True
        self._drawn_at = time.monotonic()


def _render(logs: list[dict[str, Any]], validations: list[dict[str, Any]], score: str) -> bytes:
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import EngFormatter, MaxNLocator

    # Fixed margins, since a layout engine draws everything twice.
    figure = Figure(figsize=(12, 3.6), dpi=100)
    losses, scores, speeds = panels = figure.subplots(
        1, 3, sharex=True, gridspec_kw={"left": 0.05, "right": 0.98, "bottom": 0.14, "top": 0.9, "wspace": 0.2}
    )
    losses.plot(*_series(logs, "loss"), color=_TRAIN_COLOR, label="training, with any label smoothing")
    losses.plot(*_series(validations, "valid_loss"), "o-", color=_VALID_COLOR, markersize=4, label="validation")
    losses.legend(loc="upper right", frameon=False)
    scores.plot(*_series(validations, score), "o-", color=_VALID_COLOR, markersize=4)
    if keys := sorted({key for event in validations for key in event if key.endswith(f"/{score}")}):
        for index, key in enumerate(keys):
            scores.plot(*_series(validations, key), "o--", color=f"C{index + 2}", markersize=3, label=key.split("/")[0])
        scores.legend(frameon=False)
    title = f"Validation {LABELS.get(score, score)}"
    if best := [event for event in validations if event["best"] and event.get(score) is not None][-1:]:
        scores.plot(*_series(best, score), "*", color="black", markersize=11)
        title += f" (saved: {best[0][score]:.4g}, step {best[0]['step']})"
    steps, rates = _series(logs, "target_tokens_per_second")
    speeds.plot(steps, rates, color=_TRAIN_COLOR)
    speeds.set_ylim(0, 1.1 * max(rates) or 1)
    speeds.set_xlim(left=0)
    speeds.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    for axis in (speeds.xaxis, speeds.yaxis):
        axis.set_major_formatter(EngFormatter(sep=""))
    for panel, text in zip(panels, ("Loss per target token", title, "Target tokens per second"), strict=True):
        panel.set_title(text, y=1, fontsize=11)  # with y given, matplotlib does not measure the ticks
        panel.set_xlabel("step")
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(content := BytesIO(), format="png", metadata={"Software": _SOFTWARE})
    return content.getvalue()


def _series(events: list[dict[str, Any]], name: str) -> tuple[list[int], list[float]]:
    present = [event for event in events if name in event]  # the metric may have changed when the run resumed
    return [event["step"] for event in present], [event[name] for event in present]
