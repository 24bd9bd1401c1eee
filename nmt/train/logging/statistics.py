"""Running statistics of updates. They stay on the device until they are needed, to avoid a sync at each step."""

from dataclasses import dataclass, field

import torch

from nmt.parallel.ranks import Ranks
from nmt.train.loader import RankBatch
from nmt.train.updater import UpdateResult


@dataclass
class Totals:
    """Sums over some steps. The field names are stored in checkpoints."""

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
        self._pending: list[tuple[UpdateResult, Totals | None]] = []
        self._local, self._last = Totals(), Totals()

    def add(self, rank_batch: RankBatch, result: UpdateResult) -> None:
        counts = Totals(padded_tokens=result.graph_padding)
        for batch in rank_batch.micro_batches:
            counts.add(Totals(0.0, batch.source_tokens, batch.target_tokens, batch.padded_tokens))
        self._pending.append((result, counts if rank_batch.weight else None))

    def sync(self) -> list[bool]:
        """Wait for the device, and return whether each update was skipped. Add the others to the totals."""
        tensors = [tensor for result, _ in self._pending for tensor in (result.skipped, *result.metrics.values())]
        values, skips = iter(torch.stack(tensors).tolist()), []
        for result, counts in self._pending:
            skips.append(bool(next(values)))
            metrics = {name: next(values) for name in result.metrics}
            self._last = counts or Totals()
            if counts and not skips[-1]:
                counts.loss, counts.model_metrics = metrics.pop("loss"), metrics
                self._local.add(counts)
        self._pending.clear()
        return skips

    def last_loss(self) -> float:
        """The loss per target token of the last update that `sync` saw, over all ranks. All must call this."""
        losses, tokens = zip(*self._ranks.fast_all_gather((self._last.loss, self._last.target_tokens)), strict=True)
        return float(sum(losses) / sum(tokens))

    def reduce_totals(self, seconds: float) -> Totals:
        """Sum all ranks' totals since the last call. All ranks must call this."""
        totals, local, self._local = Totals(seconds=seconds), self._local, Totals()
        for rank_totals in self._ranks.fast_all_gather(local):
            totals.add(rank_totals)
        return totals
