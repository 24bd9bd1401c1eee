"""What `nmt-clean` did: the counts for each reason, with examples."""

import re
from collections import Counter
from dataclasses import dataclass, field

from nmt.io.lines import UNDECODABLE
from nmt.io.pairs import PairRow

_EXAMPLES, _EXAMPLE_WIDTH = 2, 50
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


@dataclass
class CleanReport:
    kept: int = 0
    rejected: Counter[str] = field(default_factory=Counter)  # by reason
    examples: dict[str, list[tuple[int, str, str]]] = field(default_factory=dict)  # line number, source and target

    def count_rejected(self, row: PairRow, reason: str) -> None:
        self.rejected[reason] += 1
        if self.rejected[reason] <= _EXAMPLES:
            self.examples.setdefault(reason, []).append((row.number, *escaped(row)))

    def __str__(self) -> str:
        total = self.kept + self.rejected.total()
        lines = [f"Kept {self.kept:,} of {total:,} pairs ({self.kept / max(total, 1):.1%})."]
        for reason, count in self.rejected.most_common():
            lines.append(f"{reason}: {count:,} ({count / total:.1%})")
            lines += [
                f"  line {line}: {_shown(one)}  |||  {_shown(other)}" for line, one, other in self.examples[reason]
            ]
        return "\n".join(lines)


def escaped(row: PairRow) -> tuple[str, str]:
    """The sides as cells of TSV: a tab is written as \\t, and a bad byte as U+FFFD."""
    source, target = (
        text.replace("\t", r"\t").replace("\r", r"\r").replace(UNDECODABLE, "\ufffd")
        for text in (row.source, row.target)
    )
    return source, target


def _shown(text: str) -> str:
    """Control characters must not reach a terminal."""
    return _CONTROL.sub("\ufffd", text if len(text) <= _EXAMPLE_WIDTH else text[: _EXAMPLE_WIDTH - 1] + "…")
