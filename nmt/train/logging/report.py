"""What a run tells of itself: metrics.jsonl and its views, and a progress bar or plain lines on stderr."""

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
from nmt.train.logging.mfu import MFUEstimator
from nmt.train.logging.plot import ProgressPlot
from nmt.train.logging.statistics import Totals
from nmt.train.logging.tensorboard import TensorBoardWriter
from nmt.train.optim.schedule import Progress
from nmt.train.run.folder import RunFolder
from nmt.train.validation import ValidationResult, describe, sample_lines

_LONGEST_SAMPLE = 300  # characters, on stderr


def _means(totals: Totals, arithmetic: MFUEstimator | None) -> dict[str, float]:
    return {
        "loss": totals.loss / totals.target_tokens,
        "source_tokens_per_second": round(totals.source_tokens / totals.seconds, 1),
        "target_tokens_per_second": round(totals.target_tokens / totals.seconds, 1),
        "padding": round(1 - (totals.source_tokens + totals.target_tokens) / totals.padded_tokens, 4),
        **({"peak_share": round(arithmetic.share(totals), 4)} if arithmetic else {}),
    }


def _model_means(totals: Totals) -> dict[str, float]:
    return {name: total / totals.target_tokens for name, total in totals.model_metrics.items()}


class Reporter:
    """Without a folder, as on all ranks but the first, it keeps no file and draws no bar."""

    def __init__(self, folder: RunFolder | None, config: LoopConfig, clock: Progress) -> None:
        self._folder, self._config, self._clock = folder, config, clock
        self._picture = ProgressPlot(folder, config.valid_metric) if folder else None
        self._board: TensorBoardWriter | None = None
        self._totals = Totals()  # since the last log event
        self._size = 0  # bytes of the file that belong to the run as it stands
        self._checksum: int | None = 0  # of those bytes

    @contextmanager
    def opened(self, arithmetic: MFUEstimator | None) -> Iterator[None]:
        folder, self._arithmetic = self._folder, arithmetic
        with (
            (folder.metrics if folder else Path(os.devnull)).open("ab", buffering=0) as self._file,
            progress_bar(folder is not None) as self._bar,
        ):
            if folder:
                self._rewind(folder.metrics)
                if self._config.tensorboard:
                    self._board = TensorBoardWriter(folder.tensorboard, folder.events(), self._clock.seconds)
            with closing(self._board) if self._board else nullcontext():
                yield
        if self._picture:
            self._picture.draw()

    def _rewind(self, path: Path) -> None:
        """The events after the checkpoint are about to happen again. A file that is not as it was saved stays whole."""
        content = path.read_bytes()
        if self._checksum in (None, zlib.crc32(content[: self._size])):
            self._file.truncate(len(content := content[: self._size]))
        elif content:
            log.warning(f"{path} is damaged or has been edited, so its earlier events may be wrong or repeated.")
            self._file.write(ending := b"" if content.endswith(b"\n") else b"\n")
            content += ending
        self._size, self._checksum = len(content), zlib.crc32(content)

    def steps(self, totals: Totals, spent: float) -> None:
        self._totals.add(totals)
        if not self._bar.disable:
            self._bar.set_description_str(self._status(spent, {}), refresh=False)
            self._bar.update(min(spent, 1) - self._bar.n)

    def log(self, optimizer: dict[str, float], spent: float) -> None:
        self._write("log", _means(self._totals, self._arithmetic) | optimizer, _model_means(self._totals))
        if self._bar.disable:
            log.info(self._status(spent, optimizer | _model_means(self._totals)))
        self._totals = Totals()

    def validation(self, result: ValidationResult, is_best: bool) -> None:
        samples = {"samples": result.samples} if result.samples else {}
        sets = {key: value if math.isfinite(value) else None for key, value in result.set_scores().items()}
        self._write("valid", {"valid_loss": result.loss, **result.scores(), "best": is_best, **sets, **samples}, {})
        note = " (best so far)" if is_best else ""
        log.info(f"Validation at step {self._clock.step}: loss {result.loss:.3f}, {describe(result.scores())}{note}")
        for name, one in result.sets.items():
            log.info(f"  {name}: loss {one.loss:.3f}, {describe(one.scores())}")
        for sample in result.samples:
            log.info("\n".join(f"  {line}" for line in sample_lines(sample, _LONGEST_SAMPLE)))
        if self._picture:
            self._picture.draw_if_due()

    def _status(self, spent: float, details: dict[str, float]) -> str:
        shown = "".join(f"{name} {value:.3g}, " for name, value in details.items())
        clock, means = self._clock, _means(self._totals, self._arithmetic)
        share = f"{means['peak_share']:.0%} MFU, " if self._arithmetic else ""
        left = tqdm.format_interval(clock.seconds * max(1 / spent - 1, 0))
        return (
            f"step {clock.step}, epoch {clock.epochs:.2f}, loss {means['loss']:.3f}, {shown}"
            f"{means['target_tokens_per_second']:.0f} tokens/s, {share}{means['padding']:.0%} padding, {left} left"
        )

    def _write(self, event: str, values: dict[str, Any], model_metrics: dict[str, float]) -> None:
        clock = self._clock
        record = {"event": event, "step": clock.step, "epoch": round(clock.epochs, 4), **values}
        record["seconds"] = round(clock.seconds, 2)
        for name, value in model_metrics.items():  # JSON has no NaN
            record[f"model_{name}" if name in record else name] = value if math.isfinite(value) else None
        with catch_write_errors(Path(self._file.name)):
            self._size += self._file.write(line := json.dumps(record).encode() + b"\n")
        self._checksum = zlib.crc32(line, self._checksum or 0)
        if self._board:
            self._board.add([record])

    def state_dict(self) -> dict[str, Any]:
        if self._folder:  # a checkpoint must never count bytes that a power cut could lose
            os.fsync(self._file.fileno())
        return {"totals": asdict(self._totals), "size": self._size, "checksum": self._checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals, self._size = Totals(**state["totals"]), state["size"]
        self._checksum = state.get("checksum")
