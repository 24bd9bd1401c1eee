"""Swivel (Shazeer et al., 2016). Each step fits one shard of the co-occurrence matrix.

Row block b stays on rank b % ranks. Column blocks start out likewise, and rotate to the next rank after each stage, so
no two ranks ever hold the same vectors. An epoch has as many stages as there are ranks.
"""

import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nmt.embed.config import EmbedConfig
from nmt.embed.loop import RoundResult, lr_factor, permutation
from nmt.embed.swivel.loss import Block, Cells, Gradients, exact_gradients, sampled_gradients
from nmt.embed.swivel.shards import ShardedMatrix
from nmt.parallel.ranks import Ranks

ROWS, COLUMNS = 0, 1
_SIDES = ("rows", "columns")
_INITIAL_ACCUMULATOR = {"rmsprop": 1.0, "adagrad": 0.1}
_DECAY, _EPSILON = 0.1, 1e-10  # RMSProp's
_CELLS_PER_ROUND = 2**28
_MAX_STEPS_PER_ROUND = 256
_SLOW_RUN_SECONDS = 24 * 3600


def describe_epoch(shards: ShardedMatrix, config: EmbedConfig) -> str:
    grid, samples = shards.grid, config.swivel.empty_samples
    visited = grid.words * grid.blocks * min(samples, grid.side) + shards.cell_count if samples else grid.words**2
    flops = re.sub(r"[\d.]+", r"\g<0> ", tqdm.format_sizeof(6 * visited * config.dim, "FLOP"))  # 832 MFLOP
    return (
        f"An epoch has {grid.blocks**2:,} shards of up to {grid.side:,} words a side. Of their {grid.words**2:,} "
        f"cells, {shards.cell_count:,} have a count. It takes {flops}"
    )


class Swivel:
    unit, saved_tables = "cells", 4

    def __init__(self, config: EmbedConfig, folder: Path, ranks: Ranks) -> None:
        assert config.epochs and config.lr
        self._config, self._lr, self._ranks, self._shards = config, config.lr, ranks, ShardedMatrix(folder)
        self._grid = grid = self._shards.grid
        self._slots = -(-grid.blocks // ranks.world_size)  # blocks per side on each rank, some maybe unused
        self._stage_steps = self._slots**2
        self._epochs, self._epoch_steps, self._step = config.epochs, self._stage_steps * ranks.world_size, 0
        logs = np.log1p(self._shards.totals) - np.log1p(self._shards.totals[ROWS].sum()) / 2
        self._biases = torch.tensor(logs, dtype=torch.float32, device=ranks.device)
        # [side, slot, vectors or squared-gradient accumulator, offset, dim]
        self._state = torch.zeros(2, self._slots, 2, grid.side, config.dim, device=ranks.device)
        for side, block, (vectors, accumulator) in self._local_blocks():
            vectors.copy_(torch.randn(vectors.shape, generator=self._generator(0, side, block)) * config.dim**-0.5)
            accumulator.fill_(_INITIAL_ACCUMULATOR[config.swivel.optimizer])

    @staticmethod
    def floats_per_rank(folder: Path, dim: int, ranks: int) -> int:
        return 4 * ShardedMatrix(folder).grid.words * dim // ranks

    @staticmethod
    def vectors(saved: dict[str, Tensor], words: int, folder: Path) -> Iterator[Tensor]:
        """A word's vector is the sum of its row and column vectors."""
        grid = ShardedMatrix(folder).grid
        height = max(2**16 // grid.blocks, 1)
        for start in range(0, grid.side, height):
            batch = slice(start, min(start + height, grid.side))
            sums = [saved[f"rows/{i}"][0, batch] + saved[f"columns/{i}"][0, batch] for i in range(grid.blocks)]
            yield torch.stack(sums, 1).flatten(0, 1)[: words - start * grid.blocks]

    @property
    def progress(self) -> float:
        return self._step / (self._epochs * self._epoch_steps)

    def describe(self) -> str:
        seconds = self._ranks.all_reduce_max(self._ranks.run_on_all(self._time_step))[0] * self._epoch_steps
        epoch, total = (tqdm.format_interval(count * seconds + 0.5) for count in (1, self._epochs))
        hint = " That grows with the square of the vocabulary: lower max_words, or set swivel.empty_samples=128."
        is_slow = seconds * self._epochs > _SLOW_RUN_SECONDS and not self._config.swivel.empty_samples
        cost = describe_epoch(self._shards, self._config)
        return f"{cost}, and about {epoch} here, so {total} for all {self._epochs}.{hint * is_slow}"

    def train_round(self) -> RoundResult:
        stage, first = divmod(self._step, self._stage_steps)
        size = min(max(_CELLS_PER_ROUND // self._grid.side**2, 1), _MAX_STEPS_PER_ROUND, self._stage_steps - first)
        order = permutation(self._stage_steps, self._config.seed, 1, stage)[first:][:size]
        loss = self._train(order.tolist())
        self._step += size
        if self._step % self._stage_steps == 0:
            for columns in self._state[COLUMNS]:
                self._ranks.ring_shift(columns)
        return RoundResult(loss, size * self._grid.words**2 // self._epoch_steps)

    def position(self) -> dict[str, Any]:
        return {"done": self._step, "ranks": self._ranks.world_size, "epochs": self._step // self._epoch_steps}

    def tensors(self) -> dict[str, Tensor]:
        return {f"{_SIDES[side]}/{block}": state for side, block, state in self._local_blocks()}

    def restore(self, position: dict[str, Any], saved: dict[str, Tensor]) -> None:
        """A different number of ranks visits the shards in another order, so it restarts the epoch."""
        has_same_ranks = position["ranks"] == self._ranks.world_size
        self._step = position["done"] if has_same_ranks else position["epochs"] * self._epoch_steps
        for name, state in self.tensors().items():
            state.copy_(saved[name])

    def _blocks(self, side: int) -> range:
        """Return the blocks that this rank holds now, by slot."""
        moves = self._step // self._stage_steps if side == COLUMNS else 0
        return range((self._ranks.rank - moves) % self._ranks.world_size, self._grid.blocks, self._ranks.world_size)

    def _local_blocks(self) -> Iterator[tuple[int, int, Tensor]]:
        for side in (ROWS, COLUMNS):
            for slot, block in enumerate(self._blocks(side)):
                yield side, block, self._state[side, slot]

    def _train(self, order: list[int]) -> float:
        """Return the mean loss of an observed cell."""
        loss, cells = self._state.new_zeros(()), 0
        for step, shard in enumerate(order, self._step):
            slots = divmod(shard, self._slots)
            if slots[ROWS] < len(self._blocks(ROWS)) and slots[COLUMNS] < len(self._blocks(COLUMNS)):
                gradients, count = self._gradients(slots, step)
                lr = self._lr * lr_factor(step / (self._epochs * self._epoch_steps))
                for side in (ROWS, COLUMNS):
                    self._update(self._state[side, slots[side]], gradients[side], lr)
                loss, cells = loss + gradients.loss, cells + count
        return float(loss) / max(cells, 1)

    def _gradients(self, slots: tuple[int, int], step: int) -> tuple[Gradients, int]:
        """Return a shard's gradients, and its number of observed cells."""
        grid, swivel, blocks = self._grid, self._config.swivel, [self._blocks(side)[slots[side]] for side in (0, 1)]
        rows, columns = (
            Block(self._state[side, slots[side], 0, : grid.size(block)], self._biases[side, block :: grid.blocks])
            for side, block in enumerate(blocks)
        )
        *indices, counts = (torch.from_numpy(part).to(self._ranks.device) for part in self._shards.read(*blocks))
        weights = counts.sqrt() if swivel.weighting == "sqrt" else 0.1 + 0.25 * counts.sqrt()
        cells = Cells(indices[ROWS], indices[COLUMNS], counts.log(), weights)
        if not swivel.empty_samples or swivel.empty_samples >= grid.side:
            return exact_gradients(rows, columns, cells), len(counts)
        generator = self._generator(2, step, self._ranks.rank)
        return sampled_gradients(rows, columns, cells, swivel.empty_samples, generator), len(counts)

    def _update(self, state: Tensor, gradients: Tensor, lr: float) -> None:
        vectors, accumulator = state[:, : len(gradients)]
        if self._config.swivel.optimizer == "rmsprop":
            gradients /= self._grid.side  # not for AdaGrad, whose initial accumulator would then dwarf them
            accumulator.mul_(_DECAY).addcmul_(gradients, gradients, value=1 - _DECAY)
        else:
            accumulator.addcmul_(gradients, gradients)
        vectors.addcmul_(gradients, (accumulator + _EPSILON).rsqrt_(), value=-lr)

    def _time_step(self) -> float:
        """Time a step on a shard of medium-frequency words, without changing the state."""
        slots, seconds = (len(self._blocks(ROWS)) // 2, len(self._blocks(COLUMNS)) // 3), []
        for _ in range(3 if self._blocks(ROWS) and self._blocks(COLUMNS) else 0):
            started, (gradients, _) = time.perf_counter(), self._gradients(slots, 0)
            for side in (ROWS, COLUMNS):
                self._update(self._state[side, slots[side]].clone(), gradients[side], 0)
            float(gradients.loss)  # waits for a GPU
            seconds.append(time.perf_counter() - started)
        return min(seconds, default=0)

    def _generator(self, *seed: int) -> torch.Generator:
        return torch.Generator().manual_seed(int(np.random.default_rng([self._config.seed, *seed]).integers(2**63)))
