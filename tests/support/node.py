"""A script for torchrun. It fits each of a list of configs, and records what its rank saw."""

import json
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import poison_losses
from memory_model import MemoryModel

import nmt
from nmt.formats.checkpoints import CheckpointManager
from nmt.parallel.shared_memory import SharedMemoryGroup
from nmt.train import updater, validation
from nmt.train.perf import fast_path


class Routed(MemoryModel):
    """A model with an expert that only some batches use, and a buffer that each rank's batches change."""

    def __init__(self, source, target, joint, width=16, dropout=0.0):
        super().__init__(source, target, joint, width, 2, dropout)
        self.expert = torch.nn.Linear(width, width)
        self.register_buffer("level", torch.zeros(()))

    def encode(self, source, mask):
        memory = super().encode(source, mask)
        if self.training:
            self.level += (source.float().mean() / 100 - self.level) / 2
        states = memory.states if self.training else memory.states + self.level
        return nmt.Memory(source, mask, states + self.expert(states) if source[0, 1] % 2 else states)


def observe(patch, seen):
    update, all_reduce = updater.Updater.update, SharedMemoryGroup.all_reduce_mean

    def counted(*arguments):
        seen["exchanges"] += 1
        all_reduce(*arguments)

    def recorded_update(self, batches, *arguments):
        with torch.random.fork_rng():
            seen["draws"].append(torch.rand(()).item())
        seen["micro_batches"] += len(batches)
        seen["tokens"].append(sum(batch.target_tokens for batch in batches))
        outcome = update(self, batches, *arguments)
        seen["stateful"] = [name for name, one in self.model.named_parameters() if self._optimizer.state.get(one)]
        seen["checksums"].append(sum(weight.double().sum().item() for weight in self.model.parameters()))
        return outcome

    patch.setattr(updater.Updater, "update", recorded_update)
    patch.setattr(SharedMemoryGroup, "all_reduce_mean", counted)


def before(patch, owner, method, call, action):
    original, calls = getattr(owner, method), iter(range(1, 10**6))

    def changed(*arguments):
        if next(calls) == call:
            action()
        return original(*arguments)

    patch.setattr(owner, method, changed)


def run_out_of_memory():
    raise MemoryError


def fill_disk():
    raise nmt.UserError("the disk is full")


ON_TWO_MACHINES = ("drifting", "two machines")
# Injected faults, by run name and rank.
FAULTS = {
    ("unbroken", 1): lambda p: before(p, updater.Updater, "update", 1, lambda: fast_path._try("a part", fill_disk)),
    ("no shared memory", 1): lambda p: p.delattr(os, "memfd_create"),
    ("unlike devices", 1): lambda p: p.setattr("nmt.train.trainer.lr_factor", lambda *_: 2.0),
    ("interrupted", 1): lambda p: before(p, updater.Updater, "update", 5, lambda: signal.raise_signal(signal.SIGINT)),
    ("poisoned", 1): lambda p: poison_losses(p, lambda call: call == 2),
    ("drifting", 1): lambda p: p.setattr("nmt.train.trainer.lr_factor", lambda *_: 2.0),
    ("slow save", 0): lambda p: before(p, CheckpointManager, "save", 1, lambda: time.sleep(1)),
    ("full disk", 0): lambda p: before(p, CheckpointManager, "save", 2, fill_disk),
    ("failed validation", 1): lambda p: before(p, validation._SetValidator, "_translate_shard", 1, run_out_of_memory),
    # The first rank is stuck, as NCCL may be, when the second dies.
    ("killed", 0): lambda p: before(p, updater.Updater, "update", 3, lambda: time.sleep(600)),
    ("killed", 1): lambda p: before(p, updater.Updater, "update", 3, lambda: os.kill(os.getpid(), signal.SIGKILL)),
}

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    for name, config in pickle.loads((folder / "runs").read_bytes()).items():
        seen = {"exchanges": 0, "micro_batches": 0, "draws": [], "checksums": [], "tokens": [], "error": None}
        if (name, rank) == ("unshared", 1):
            config.out += " elsewhere"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("nmt.train.logging.plot.ProgressPlot.draw", lambda self: None)  # as conftest.py does
            if name in ON_TWO_MACHINES:
                patch.setattr("socket.gethostname", lambda: f"machine {rank}")
            observe(patch, seen)
            FAULTS.get((name, rank), id)(patch)
            try:
                (nmt.fit_vectors if isinstance(config, nmt.EmbedConfig) else nmt.fit)(config)
            except (nmt.UserError, KeyboardInterrupt) as error:
                seen["error"] = repr(error)
        (folder / f"{name}.{rank}.json").write_text(json.dumps(seen))
