"""Text in, text out."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from nmt.data.lines import check_line_size
from nmt.decode.config import SearchConfig
from nmt.decode.passage import Hypothesis
from nmt.decode.pipeline import search_windows
from nmt.decode.windows import full_windows
from nmt.decode.workers import Workers, load_workers
from nmt.errors import UserError, unknown
from nmt.models.folder import ModelSpec
from nmt.parallel.devices import Devices


class Translator:
    """A model that is ready to translate. Make one with `Translator.load`."""

    def __init__(self, spec: ModelSpec, workers: Workers) -> None:
        self._spec = spec
        self._workers: Workers | None = workers

    @classmethod
    def load(
        cls, model: str | Path, *, devices: Devices = "auto", precision: str = "auto", allow_code: bool = False
    ) -> "Translator":
        """Several devices get a process each. `allow_code` lets the folder of a custom model name a class to import."""
        return cls(*load_workers(model, devices, precision, allow_code))

    def close(self) -> None:
        """End its processes, if it has any, and let go of the model. Leaving a `with` block does the same."""
        if self._workers:
            self._workers.close()
        self._workers = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """The best translation of each line. The options are the search keys of `nmt-translate`, such as `beam`."""
        return [hypotheses[0].text for hypotheses in self.search(lines, **options)]

    def search(self, lines: Iterable[str], **options: Any) -> Iterator[list[Hypothesis]]:
        """Each line's `nbest` hypotheses, best first. Lines are read as results are taken, so any number may pass."""
        if isinstance(lines, str):
            raise UserError("give a list of lines, not one string: translate([text])")
        known = [spec.name for spec in fields(SearchConfig)]
        if strange := options.keys() - known:
            raise unknown("option", min(strange), known)
        if not self._workers:
            raise UserError("this Translator has been closed; load it again")
        windows = search_windows(full_windows(_checked(lines)), self._spec, self._workers, SearchConfig(**options))
        return (hypotheses for window in windows for hypotheses in window)


def _checked(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise UserError(f"line {number} of the input is {type(line).__name__}, not a string")
        check_line_size(line, "the input", number)
        if re.search("[\ud800-\udfff]", line):
            raise UserError(f"line {number} of the input is not valid text: it holds half a surrogate pair")
        yield line
