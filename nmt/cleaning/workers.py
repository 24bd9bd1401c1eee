"""Applying the rules to blocks of rows, in this process or in several."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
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


class Workers:
    """One worker is this process itself. Others end with `stack`."""

    def __init__(self, count: int, stack: ExitStack) -> None:
        self._children = []
        for index in range(count if count > 1 and CAN_START_CHILDREN else 0):
            self._children.append(child := ChildProcess(f"worker {index}", threads=1))
            stack.callback(child.kill)
            child.send(_Handler)
        self._are_starting = True

    def apply(self, rules: Rules, blocks: Iterable[Block]) -> Iterator[Block]:
        """Yield the blocks in order. Each worker has one at a time, and the next is read while they work."""
        if not self._children:
            yield from (block.with_verdicts(rules.judge(block.pairs())) for block in blocks)
            return
        for child in self._children:
            if self._are_starting:
                child.result()
            child.send(rules)
            child.result()
        self._are_starting = False
        pending: deque[tuple[ChildProcess, Block]] = deque()
        for child, block in zip(cycle(self._children), blocks):
            pairs, is_busy = block.pairs(), len(pending) == len(self._children)
            done = [pending.popleft()[1].with_verdicts(child.result())] if is_busy else []
            child.send(pairs)
            pending.append((child, block))
            yield from done
        yield from (block.with_verdicts(child.result()) for child, block in pending)


class _Handler:
    """A worker gets rules, and then the pairs to judge by them."""

    def __call__(self, message: Rules | list[Pair]) -> _Verdicts | None:
        if isinstance(message, Rules):
            self._rules = message
            return None
        return self._rules.judge(message)
