"""The results of updates, which stay on the device until somebody needs them."""

from dataclasses import dataclass, field

import torch

from nmt.parallel.ranks import Ranks
from nmt.train.loader import RankBatch
from nmt.train.updater import UpdateResult


@dataclass
class Totals:
    """Sums over some steps."""

    loss: float = 0.0
    source_tokens: int = 0
    target_tokens: int = 0
    padded_tokens: int = 0
    seconds: float = 0.0
    model_metrics: dict[str, float] = field(default_factory=dict)

    def add(self, other: "Totals") -> None:
        self.loss += other.loss
        self.source_tokens += other.source_tokens
        self.target_tokens += other.target_tokens
        self.padded_tokens += other.padded_tokens
        self.seconds += other.seconds
        for name, value in sorted(other.model_metrics.items()):
            self.model_metrics[name] = self.model_metrics.get(name, 0.0) + value


class RunningStatistics:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._unread: list[tuple[UpdateResult, Totals | None]] = []
        self._own = Totals()

    def add(self, share: RankBatch, outcome: UpdateResult) -> None:
        counts = Totals(padded_tokens=outcome.graph_padding)
        for batch in share.micro_batches:
            counts.add(Totals(0.0, batch.source_tokens, batch.target_tokens, batch.padded_tokens))
        self._unread.append((outcome, counts if share.weight else None))

    def read(self) -> list[bool]:
        """Wait for the device, and say of each update whether it was skipped. The others count towards the totals."""
        tensors = [tensor for outcome, _ in self._unread for tensor in (outcome.skipped, *outcome.metrics.values())]
        values, skips = iter(torch.stack(tensors).tolist()), []
        for outcome, counts in self._unread:
            skips.append(bool(next(values)))
            metrics = {name: next(values) for name in outcome.metrics}
            if counts and not skips[-1]:
                counts.loss, counts.model_metrics = metrics.pop("loss"), metrics
                self._own.add(counts)
        self._unread.clear()
        return skips

    def take_totals(self, seconds: float) -> Totals:
        """Of all that the ranks have read since the last call, which they must make together."""
        totals, own, self._own = Totals(seconds=seconds), self._own, Totals()
        for one in self._ranks.fast_all_gather(own):
            totals.add(one)
        return totals
