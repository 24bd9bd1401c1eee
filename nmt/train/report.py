"""What a run tells of itself: metrics.jsonl, and a progress bar or plain lines on stderr."""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nmt.data.batch import Batch
from nmt.log import log
from nmt.train.schedule import Clock
from nmt.train.validation import Validation


@dataclass
class _Totals:
    """Sums over the steps since the last log event."""

    loss: float = 0.0
    source_tokens: int = 0
    target_tokens: int = 0
    padded_tokens: int = 0
    seconds: float = 0.0
    model_metrics: dict[str, float] = field(default_factory=dict)

    def model_means(self) -> dict[str, float]:
        return {name: total / self.target_tokens for name, total in self.model_metrics.items()}

    def means(self) -> dict[str, float]:
        return {
            "loss": self.loss / self.target_tokens,
            "source_tokens_per_second": round(self.source_tokens / self.seconds, 1),
            "target_tokens_per_second": round(self.target_tokens / self.seconds, 1),
            "padding": round(1 - (self.source_tokens + self.target_tokens) / self.padded_tokens, 4),
        }


class Report:
    def __init__(self, path: Path, clock: Clock) -> None:
        self._path, self._clock = path, clock
        self._totals = _Totals()
        self._size = 0  # bytes of the file that belong to the run as it stands

    @contextmanager
    def opened(self) -> Iterator[None]:
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        with (
            self._path.open("ab", buffering=0) as self._file,
            tqdm(
                total=1, bar_format=layout, dynamic_ncols=True, miniters=0, disable=not sys.stderr.isatty()
            ) as self._bar,
        ):
            # Events after the checkpoint are about to happen again.
            self._size = self._file.truncate(min(self._size, self._file.tell()))
            yield

    def step(self, batches: Sequence[Batch], metrics: dict[str, float], seconds: float, spent: float) -> None:
        totals = self._totals
        totals.loss += metrics["loss"]
        for name in sorted(metrics.keys() - {"loss"}):
            totals.model_metrics[name] = totals.model_metrics.get(name, 0.0) + metrics[name]
        totals.seconds += seconds
        for batch in batches:
            totals.source_tokens += batch.source_tokens
            totals.target_tokens += batch.target_tokens
            totals.padded_tokens += batch.padded_tokens
        if not self._bar.disable:
            self._bar.set_description_str(self._status(spent, {}), refresh=False)
            self._bar.update(min(spent, 1) - self._bar.n)

    def log(self, optimizer: dict[str, float], spent: float) -> None:
        self._write("log", self._totals.means() | optimizer, self._totals.model_means())
        if self._bar.disable:
            log.info(self._status(spent, optimizer | self._totals.model_means()))
        self._totals = _Totals()

    def validation(self, result: Validation, is_best: bool) -> None:
        self._write("valid", {"valid_loss": result.loss, "bleu": result.bleu, "best": is_best}, {})
        note = " (best so far)" if is_best else ""
        log.info(f"Validation at step {self._clock.step}: loss {result.loss:.3f}, BLEU {result.bleu:.2f}{note}")

    def _status(self, spent: float, details: dict[str, float]) -> str:
        shown = "".join(f"{name} {value:.3g}, " for name, value in details.items())
        clock, means = self._clock, self._totals.means()
        left = tqdm.format_interval(clock.seconds * max(1 / spent - 1, 0))
        return (
            f"step {clock.step}, epoch {clock.epochs:.2f}, loss {means['loss']:.3f}, {shown}"
            f"{means['target_tokens_per_second']:.0f} tokens/s, {means['padding']:.0%} padding, {left} left"
        )

    def _write(self, event: str, values: dict[str, Any], model_metrics: dict[str, float]) -> None:
        clock = self._clock
        record = {"event": event, "step": clock.step, "epoch": round(clock.epochs, 4), **values}
        record["seconds"] = round(clock.seconds, 2)
        for name, value in model_metrics.items():  # JSON has no NaN
            record[f"model_{name}" if name in record else name] = value if math.isfinite(value) else None
        self._size += self._file.write(json.dumps(record).encode() + b"\n")

    def state_dict(self) -> dict[str, Any]:
        os.fsync(self._file.fileno())  # a checkpoint must never count bytes that a power cut could lose
        return {"totals": asdict(self._totals), "size": self._size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals, self._size = _Totals(**state["totals"]), state["size"]
