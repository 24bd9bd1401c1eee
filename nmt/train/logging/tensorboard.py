"""Writing a run's events for TensorBoard."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nmt.errors import UserError
from nmt.log import log
from nmt.train.validation import sample_lines

_SUFFIX = ".nmt"  # distinguishes our event files from any that user code writes
_SECTIONS = {"log": "train", "valid": "valid", "callback": "callback"}


def writer_class() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError(
            f"train.tensorboard needs the tensorboard package ({error}); run: pip install 'nmt[tensorboard]'"
        ) from None
    return SummaryWriter


class TensorBoardWriter:
    """Each start rewrites the run's `history`, so TensorBoard matches metrics.jsonl however the last start ended."""

    def __init__(self, folder: Path, history: Iterable[dict[str, Any]], seconds: float) -> None:
        self._folder, self._start_time = folder, time.time() - seconds
        try:
            folder.mkdir(exist_ok=True)
            for path in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
                path.write_bytes(b"")  # a running TensorBoard can get stuck on a deleted file
            # purge_step makes TensorBoard discard what it read from those files.
            self._writer = writer_class()(str(folder), purge_step=0, filename_suffix=_SUFFIX)
        except OSError as error:
            raise UserError(
                f"cannot write to {folder}: {error.strerror}; move it, or unset train.tensorboard"
            ) from None
        self.add(history)

    def add(self, events: Iterable[dict[str, Any]]) -> None:
        if not self._writer:
            return
        try:
            for event in events:
                self._add(event)
            self._writer.flush()
        except OSError as error:
            log.warning(f"Cannot write to {self._folder}: {error.strerror}. The run goes on without TensorBoard.")
            self.close()

    def _add(self, event: dict[str, Any]) -> None:
        section, when = _SECTIONS[event["event"]], (event["step"], self._start_time + event["seconds"])
        for name, value in event.items():
            if type(value) in (int, float) and name not in ("step", "seconds"):
                self._writer.add_scalar(f"{section}/{name.removeprefix(f'{section}_')}", value, *when)
        for number, sample in enumerate(event.get("samples", []) if section == "valid" else [], 1):
            # A code fence disables Markdown and HTML, and a line that starts with a label cannot close it.
            self._writer.add_text(f"samples/{number}", "\n".join(["```", *sample_lines(sample), "```"]), *when)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with suppress(OSError):  # `add` has already flushed or warned
                writer.close()
