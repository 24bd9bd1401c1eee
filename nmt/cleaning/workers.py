"""Applying the rules to blocks of rows, in this process or in several."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle

import numpy as np

from nmt.cleaning.inputs import defect
from nmt.data.filters.rules import Rules
from nmt.io.pairs import Pair, PairRow
from nmt.parallel.children import CAN_START_CHILDREN, ChildProcess

_Verdicts = tuple[list[str], np.ndarray]  # as from Rules.judge


class Block:
    """Rows, each with the reason to reject it, or "" while it is kept."""

    def __init__(self, rows: list[PairRow]) -> None:
        self.rows, self.reasons = rows, list(map(defect, rows))
        self.hashes = np.zeros(len(rows), np.uint64)

    def kept(self) -> list[int]:
        return [index for index, reason in enumerate(self.reasons) if not reason]

    def pairs(self) -> list[Pair]:
        """Those that are kept."""
        return [(row.source, row.target) for row, reason in zip(self.rows, self.reasons, strict=True) if not reason]

    def reject(self, reason: str, is_rejected: np.ndarray) -> None:
        """`is_rejected` is for the rows that are kept."""
        for index in np.array(self.kept(), int)[is_rejected].tolist():
            self.reasons[index] = reason

    def with_verdicts(self, verdicts: _Verdicts) -> "Block":
        kept = self.kept()
        self.hashes[kept] = verdicts[1]
        for index, reason in zip(kept, verdicts[0], strict=True):
            self.reasons[index] = reason
        return self


def apply_rules(rules: Rules, blocks: Iterator[Block], workers: int) -> Iterator[Block]:
    """Yield the blocks in order. Each worker has one at a time, and the next is read while they work."""
    if workers == 1 or not CAN_START_CHILDREN:
        yield from (block.with_verdicts(rules.judge(block.pairs())) for block in blocks)
        return
    with ExitStack() as stack:
        children = []
        for index in range(workers):
            children.append(ChildProcess(f"worker {index}", threads=1))
            stack.callback(children[-1].kill)
        for child in children:
            child.send(partial(getattr, rules, "judge"))
        for child in children:
            child.result()
        pending: deque[tuple[ChildProcess, Block]] = deque()
        for child, block in zip(cycle(children), blocks):
            pairs = block.pairs()
            done = [pending.popleft()[1].with_verdicts(child.result())] if len(pending) == workers else []
            child.send(pairs)
            pending.append((child, block))
            yield from done
        yield from (block.with_verdicts(child.result()) for child, block in pending)
