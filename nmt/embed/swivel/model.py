"""Swivel: a step fits one shard.

Block b of the rows stays with rank b % ranks. The blocks of the columns are dealt out alike, and move on by one rank
after each stage, so that no two ranks ever hold the same vectors. After as many stages as ranks, an epoch is over.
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
from nmt.embed.loop import Round, rate_factor, shuffled
from nmt.embed.swivel.loss import Cells, Gradients, Side, exact_gradients, sampled_gradients
from nmt.embed.swivel.shards import Shards
from nmt.parallel.ranks import Ranks

ROWS, COLUMNS = 0, 1
_SIDES = ("rows", "columns")
_FIRST_SQUARES = {"rmsprop": 1.0, "adagrad": 0.1}
_DECAY, _EPSILON = 0.1, 1e-10  # RMSProp's
_CELLS_IN_A_ROUND = 2**28
_MOST_STEPS_IN_A_ROUND = 256
_HOPELESS_SECONDS = 24 * 3600


def describe_epoch(shards: Shards, config: EmbedConfig) -> str:
    grid, samples = shards.grid, config.swivel.empty_samples
    met = grid.words * grid.blocks * min(samples, grid.side) + shards.cell_count if samples else grid.words**2
    operations = re.sub(r"[\d.]+", r"\g<0> ", tqdm.format_sizeof(6 * met * config.dim, "FLOP"))  # 832 MFLOP
    return (
        f"An epoch has {grid.blocks**2:,} shards of up to {grid.side:,} words a side. Of their {grid.words**2:,} "
        f"cells, {shards.cell_count:,} have a count. It takes {operations}"
    )


class Swivel:
    unit, saved_tables = "cells", 4

    def __init__(self, config: EmbedConfig, folder: Path, ranks: Ranks) -> None:
        assert config.epochs and config.lr
        self._config, self._rate, self._ranks, self._shards = config, config.lr, ranks, Shards(folder)
        self._grid = grid = self._shards.grid
        self._slots = -(-grid.blocks // ranks.world_size)  # blocks of each side that a rank holds, some maybe unused
        self._stage_steps = self._slots**2
        self._epochs, self._epoch_steps, self._done = config.epochs, self._stage_steps * ranks.world_size, 0
        logs = np.log1p(self._shards.totals) - np.log1p(self._shards.totals[ROWS].sum()) / 2
        self._biases = torch.tensor(logs, dtype=torch.float32, device=ranks.device)
        # [side, slot, the vectors or the optimizer's squares, offset, dim]
        self._state = torch.zeros(2, self._slots, 2, grid.side, config.dim, device=ranks.device)
        for side, block, (vectors, squares) in self._held():
            vectors.copy_(torch.randn(vectors.shape, generator=self._generator(0, side, block)) * config.dim**-0.5)
            squares.fill_(_FIRST_SQUARES[config.swivel.optimizer])

    @staticmethod
    def numbers_held(folder: Path, dim: int, ranks: int) -> int:
        return 4 * Shards(folder).grid.words * dim // ranks

    @staticmethod
    def vectors(saved: dict[str, Tensor], words: int, folder: Path) -> Iterator[Tensor]:
        """A word's is the sum of its row's and its column's."""
        grid = Shards(folder).grid
        height = max(2**16 // grid.blocks, 1)
        for start in range(0, grid.side, height):
            band = slice(start, min(start + height, grid.side))
            sums = [
                saved[f"rows/{block}"][0, band] + saved[f"columns/{block}"][0, band] for block in range(grid.blocks)
            ]
            yield torch.stack(sums, 1).flatten(0, 1)[: words - start * grid.blocks]

    @property
    def spent(self) -> float:
        return self._done / (self._epochs * self._epoch_steps)

    def describe(self) -> str:
        seconds = self._ranks.all_reduce_max(self._ranks.run_on_all(self._time_a_step))[0] * self._epoch_steps
        epoch, whole = (tqdm.format_interval(count * seconds + 0.5) for count in (1, self._epochs))
        cure = " That grows with the square of the vocabulary: lower max_words, or set swivel.empty_samples=128."
        is_hopeless = seconds * self._epochs > _HOPELESS_SECONDS and not self._config.swivel.empty_samples
        cost = describe_epoch(self._shards, self._config)
        return f"{cost}, and about {epoch} here, so {whole} for all {self._epochs}.{cure * is_hopeless}"

    def advance(self) -> Round:
        stage, first = divmod(self._done, self._stage_steps)
        size = min(max(_CELLS_IN_A_ROUND // self._grid.side**2, 1), _MOST_STEPS_IN_A_ROUND, self._stage_steps - first)
        order = shuffled(self._stage_steps, self._config.seed, 1, stage)[first:][:size]
        loss = self._learn(order.tolist())
        self._done += size
        if self._done % self._stage_steps == 0:
            for columns in self._state[COLUMNS]:
                self._ranks.ring_shift(columns)
        return Round(loss, size * self._grid.words**2 // self._epoch_steps)

    def position(self) -> dict[str, Any]:
        return {"done": self._done, "ranks": self._ranks.world_size, "epochs": self._done // self._epoch_steps}

    def tensors(self) -> dict[str, Tensor]:
        return {f"{_SIDES[side]}/{block}": state for side, block, state in self._held()}

    def restore(self, position: dict[str, Any], saved: dict[str, Tensor]) -> None:
        """Other ranks take the shards in another order, so they start the epoch again."""
        self._done = (
            position["done"] if position["ranks"] == self._ranks.world_size else position["epochs"] * self._epoch_steps
        )
        for name, state in self.tensors().items():
            state.copy_(saved[name])

    def _blocks(self, side: int) -> range:
        """Those that this rank holds now, by slot."""
        moves = self._done // self._stage_steps if side == COLUMNS else 0
        return range((self._ranks.rank - moves) % self._ranks.world_size, self._grid.blocks, self._ranks.world_size)

    def _held(self) -> Iterator[tuple[int, int, Tensor]]:
        for side in (ROWS, COLUMNS):
            for slot, block in enumerate(self._blocks(side)):
                yield side, block, self._state[side, slot]

    def _learn(self, order: list[int]) -> float:
        """Returns the mean loss of a cell that has a count."""
        loss, cells = self._state.new_zeros(()), 0
        for step, shard in enumerate(order, self._done):
            slots = divmod(shard, self._slots)
            if slots[ROWS] < len(self._blocks(ROWS)) and slots[COLUMNS] < len(self._blocks(COLUMNS)):
                gradients, count = self._gradients(slots, step)
                rate = self._rate * rate_factor(step / (self._epochs * self._epoch_steps))
                for side in (ROWS, COLUMNS):
                    self._update(self._state[side, slots[side]], gradients[side], rate)
                loss, cells = loss + gradients.loss, cells + count
        return float(loss) / max(cells, 1)

    def _gradients(self, slots: tuple[int, int], step: int) -> tuple[Gradients, int]:
        """Also gives the number of cells that have a count."""
        grid, swivel, blocks = self._grid, self._config.swivel, [self._blocks(side)[slots[side]] for side in (0, 1)]
        rows, columns = (
            Side(self._state[side, slots[side], 0, : grid.size(block)], self._biases[side, block :: grid.blocks])
            for side, block in enumerate(blocks)
        )
        *places, counts = (torch.from_numpy(part).to(self._ranks.device) for part in self._shards.read(*blocks))
        weights = counts.sqrt() if swivel.weighting == "sqrt" else 0.1 + 0.25 * counts.sqrt()
        cells = Cells(places[ROWS], places[COLUMNS], counts.log(), weights)
        if not swivel.empty_samples or swivel.empty_samples >= grid.side:
            return exact_gradients(rows, columns, cells), len(counts)
        generator = self._generator(2, step, self._ranks.rank)
        return sampled_gradients(rows, columns, cells, swivel.empty_samples, generator), len(counts)

    def _update(self, state: Tensor, gradients: Tensor, rate: float) -> None:
        vectors, squares = state[:, : len(gradients)]
        if self._config.swivel.optimizer == "rmsprop":
            gradients /= self._grid.side  # AdaGrad's would then never outgrow its first squares, and barely move
            squares.mul_(_DECAY).addcmul_(gradients, gradients, value=1 - _DECAY)
        else:
            squares.addcmul_(gradients, gradients)
        vectors.addcmul_(gradients, (squares + _EPSILON).rsqrt_(), value=-rate)

    def _time_a_step(self) -> float:
        """On copies, and on a shard of middling words."""
        slots, seconds = (len(self._blocks(ROWS)) // 2, len(self._blocks(COLUMNS)) // 3), []
        for _ in range(3 if self._blocks(ROWS) and self._blocks(COLUMNS) else 0):
            started, (gradients, _) = time.perf_counter(), self._gradients(slots, 0)
            for side in (ROWS, COLUMNS):
                self._update(self._state[side, slots[side]].clone(), gradients[side], 0)
            float(gradients.loss)  # waits for a GPU
            seconds.append(time.perf_counter() - started)
        return min(seconds, default=0)

    def _generator(self, *purpose: int) -> torch.Generator:
        return torch.Generator().manual_seed(int(np.random.default_rng([self._config.seed, *purpose]).integers(2**63)))
