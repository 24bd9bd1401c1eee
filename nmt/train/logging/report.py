"""Reporting: metrics.jsonl, with its plot and TensorBoard copy, and a progress bar or log lines on stderr."""

import json
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nmt.io.files import catch_write_errors
from nmt.log import log, progress_bar
from nmt.train.config import LoopConfig
from nmt.train.hooks.metric import ValidMetric
from nmt.train.logging.mfu import MFUEstimator
from nmt.train.logging.plot import ProgressPlot
from nmt.train.logging.statistics import Totals
from nmt.train.logging.tensorboard import TensorBoardWriter
from nmt.train.optim.schedule import Progress
from nmt.train.run.folder import RunFolder
from nmt.train.validation import ValidationResult, sample_lines

_MAX_SAMPLE_CHARS = 300  # on stderr


def _means(totals: Totals, mfu: MFUEstimator | None) -> dict[str, float]:
    return {
        "loss": totals.loss / totals.target_tokens,
        "source_tokens_per_second": round(totals.source_tokens / totals.seconds, 1),
        "target_tokens_per_second": round(totals.target_tokens / totals.seconds, 1),
        "padding": round(1 - (totals.source_tokens + totals.target_tokens) / totals.padded_tokens, 4),
        **({"peak_share": round(mfu.utilization(totals), 4)} if mfu else {}),
    }


def _finite(values: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class Reporter:
    """Without a folder, as on all ranks but rank 0, it writes no file and draws no bar."""

    def __init__(self, folder: RunFolder | None, config: LoopConfig, metric: ValidMetric, progress: Progress) -> None:
        self._folder, self._config, self._metric, self._progress = folder, config, metric, progress
        self._logged_at: dict[str, int] = {}  # the last step of each value that callbacks log
        self._plot = ProgressPlot(folder, metric.name) if folder else None
        self._tensorboard: TensorBoardWriter | None = None
        self._totals = Totals()  # since the last log event
        self._size = 0  # the valid bytes of metrics.jsonl
        self._checksum: int | None = 0  # of those bytes

    @contextmanager
    def open(self, mfu: MFUEstimator | None) -> Iterator[None]:
        folder, self._mfu = self._folder, mfu
        with (
            (folder.metrics if folder else Path(os.devnull)).open("ab", buffering=0) as self._file,
            progress_bar(folder is not None) as self._bar,
        ):
            if folder:
                self._rewind(folder.metrics)
                if self._config.tensorboard:
                    self._tensorboard = TensorBoardWriter(folder.tensorboard, folder.events(), self._progress.seconds)
            with closing(self._tensorboard) if self._tensorboard else nullcontext():
                yield
        if self._plot:
            self._plot.draw()

    def _rewind(self, path: Path) -> None:
        """Drop the events after the checkpoint, which will be repeated. A file that was modified is kept whole."""
        content = path.read_bytes()
        if self._checksum in (None, zlib.crc32(content[: self._size])):
            self._file.truncate(len(content := content[: self._size]))
        elif content:
            log.warning(f"{path} is damaged or has been edited, so its earlier events may be wrong or repeated.")
            self._file.write(ending := b"" if content.endswith(b"\n") else b"\n")
            content += ending
        self._size, self._checksum = len(content), zlib.crc32(content)

    def add_steps(self, totals: Totals, budget_used: float) -> None:
        self._totals.add(totals)
        if not self._bar.disable:
            self._bar.set_description_str(self._status(budget_used, {}), refresh=False)
            self._bar.update(min(budget_used, 1) - self._bar.n)

    def log(self, optimizer: dict[str, float], budget_used: float) -> None:
        model_metrics = {name: total / self._totals.target_tokens for name, total in self._totals.model_metrics.items()}
        self._write("log", _means(self._totals, self._mfu) | optimizer, model_metrics)
        if self._bar.disable:
            log.info(self._status(budget_used, optimizer | model_metrics))
        self._totals = Totals()

    def callback_values(self, values: dict[str, float]) -> None:
        """stderr shows a value that comes at every step only as often as the loss."""
        if not values:
            return
        self._write("callback", _finite(values), {})
        step = self._progress.step
        is_due = step % self._config.log_every == 0
        if shown := [name for name in values if is_due or self._logged_at.get(name) != step - 1]:
            log.info(f"Callbacks at step {step}: {', '.join(f'{name} {values[name]:g}' for name in shown)}")
        self._logged_at |= dict.fromkeys(values, step)

    def validation(self, result: ValidationResult, is_best: bool) -> None:
        samples = {"samples": result.samples} if result.samples else {}
        scores, sets = _finite(result.scores()), _finite(result.set_scores())
        self._write("valid", {"valid_loss": result.loss, **scores, "best": is_best, **sets, **samples}, {})
        note = " (best so far)" if is_best else ""
        log.info(f"Validation at step {self._progress.step}: {result.describe(self._metric)}{note}")
        for name, set_result in result.sets.items():
            log.info(f"  {name}: {set_result.describe(self._metric)}")
        for sample in result.samples:
            log.info("\n".join(f"  {line}" for line in sample_lines(sample, _MAX_SAMPLE_CHARS)))
        if self._plot:
            self._plot.draw_if_due()

    def _status(self, budget_used: float, details: dict[str, float]) -> str:
        shown = "".join(f"{name} {value:.3g}, " for name, value in details.items())
        progress, means = self._progress, _means(self._totals, self._mfu)
        mfu = f"{means['peak_share']:.0%} MFU, " if self._mfu else ""
        left = tqdm.format_interval(progress.seconds * max(1 / budget_used - 1, 0))
        return (
            f"step {progress.step}, epoch {progress.epochs:.2f}, loss {means['loss']:.3f}, {shown}"
            f"{means['target_tokens_per_second']:.0f} tokens/s, {mfu}{means['padding']:.0%} padding, {left} left"
        )

    def _write(self, event: str, values: dict[str, Any], model_metrics: dict[str, float]) -> None:
        progress = self._progress
        record = {"event": event, "step": progress.step, "epoch": round(progress.epochs, 4), **values}
        record["seconds"] = round(progress.seconds, 2)
        for name, value in _finite(model_metrics).items():
            record[f"model_{name}" if name in record else name] = value
        with catch_write_errors(Path(self._file.name)):
            self._size += self._file.write(line := json.dumps(record).encode() + b"\n")
        self._checksum = zlib.crc32(line, self._checksum or 0)
        if self._tensorboard:
            self._tensorboard.add([record])

    def state_dict(self) -> dict[str, Any]:
        if self._folder:  # a checkpoint must not count bytes that a power failure could lose
            os.fsync(self._file.fileno())
        return {"totals": asdict(self._totals), "size": self._size, "checksum": self._checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals, self._size, self._checksum = Totals(**state["totals"]), state["size"], state["checksum"]
