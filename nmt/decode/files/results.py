"""A window's output, as it is written, saved for resuming and sent between ranks, and the totals of a run."""

from collections import Counter
from typing import NamedTuple

from nmt.log import log


class WindowResult(NamedTuple):
    first_line: int
    lines: int
    text: str
    tokens: int
    warnings: dict[str, list[int]]  # the numbers of the lines that have each
    has_term: bool  # whether a glossary term has matched, here or in another window
    ends_window: bool  # a window that has a bad line comes line by line, up to that one

    @property
    def next_line(self) -> int:
        return self.first_line + self.lines


class Totals:
    def __init__(self) -> None:
        self.lines, self.tokens, self.has_term = 0, 0, False
        self._warnings, self._first_lines = Counter[str](), dict[str, int]()

    def add(self, result: WindowResult) -> None:
        self.lines += result.lines
        self.tokens += result.tokens
        self.has_term |= result.has_term
        for name, numbers in result.warnings.items():
            self._warnings[name] += len(numbers)
            self._first_lines.setdefault(name, numbers[0])

    def stats(self, seconds: float) -> dict[str, float]:
        return {"sentences": self.lines, "target_tokens": self.tokens, "seconds": seconds}

    def log_warnings(self, glossary: str | None) -> None:
        if counts := self._warnings.most_common():
            parts = (f"{name} in {total:,} (first in line {self._first_lines[name]})" for name, total in counts)
            log.warning(f"Some lines have warnings: {', '.join(parts)}. format=jsonl shows each line's.")
        if glossary and not self.has_term:
            log.warning(f"No source term of {glossary} is in the input; are its columns the right way round?")
