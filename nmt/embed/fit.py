"""`fit_vectors`: prepare the text, train on all ranks, and write the vectors."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nmt.embed.checks import check_config
from nmt.embed.config import EmbedConfig
from nmt.embed.loop import TrainingLoop, divergence_error
from nmt.embed.prepare import prepare
from nmt.embed.prepared import explain_damage, read_manifest
from nmt.embed.skipgram.model import SkipGram
from nmt.embed.swivel.model import Swivel, describe_epoch
from nmt.embed.swivel.shards import KIND, ShardedMatrix
from nmt.embed.vocabulary import WordVocab
from nmt.embed.work_folder import WorkFolder, changed_run_error
from nmt.errors import UserError, describe_changes
from nmt.io.files import lock_folder
from nmt.io.word_vectors import is_binary, write_vectors
from nmt.log import errors_only, log
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.options import walk_options
from nmt.parallel.devices import choose_devices, explain_cuda_errors, is_out_of_memory, use_device
from nmt.parallel.launch import is_under_torchrun, run_ranks, torchrun_ranks
from nmt.parallel.memory import available_memory
from nmt.parallel.ranks import Ranks

_METHODS: dict[str, type[SkipGram | Swivel]] = {"skipgram": SkipGram, "swivel": Swivel}
_FIXED_OPTIONS = (  # a resumed run cannot change these
    *("method", "dim", "epochs", "lr", "seed", "swivel.optimizer", "swivel.weighting", "swivel.empty_samples"),
    *("skipgram.negatives", "skipgram.noise", "skipgram.batch_size", "skipgram.subsample"),
)
_DIVERGED_VALUE = 1000  # a vector component this large means that training has diverged
_MEMORY_HINT = "lower dim or max_words, or give swivel more devices"


@dataclass(frozen=True)
class EmbedPlan:
    config: EmbedConfig
    work: WorkFolder
    prepared: Path  # the tokens or the shards
    words: int
    identity: dict[str, Any]  # the options and data that a resumed run must match


def fit_vectors(config: EmbedConfig) -> Path:
    """Train vectors, or resume, and return `config.output`. Without one, only count, and return `swivel.shards`."""
    check_config(config)
    config = config.with_defaults()
    if is_under_torchrun():
        with torchrun_ranks(config.devices) as ranks, ExitStack() as locks:
            if plan := ranks.run_on_main(partial(_lock_and_plan, config, locks)):  # rank 0's options apply
                _train(plan, ranks)
                ranks.run_on_main(partial(_write, plan))
    else:
        devices = choose_devices(config.devices)
        with ExitStack() as locks:
            if plan := _lock_and_plan(config, locks):
                run_ranks(partial(_train, plan), devices)
                _write(plan)
    return Path(config.output or config.swivel.shards or "")


def _lock_and_plan(config: EmbedConfig, locks: ExitStack) -> EmbedPlan | None:
    """Lock the work folder and prepare the data. Return None if the run only counts."""
    if not config.output:
        _prepare(config, folder := Path(config.swivel.shards or ""), resumes=False)
        log.info(f"{folder} holds the counts. {describe_epoch(ShardedMatrix(folder), config)} with dim={config.dim}.")
        return None
    work = WorkFolder(str(config.output), config.method)
    locks.enter_context(work.locked())
    saved = work.checkpoints.identity() or {}
    identity = {key: value for key, _, value in walk_options(config) if key in _FIXED_OPTIONS}
    identity["window"] = config.window if config.method == "skipgram" else None  # Swivel's is in its shards' manifest
    if changes := describe_changes({key: saved[key] for key in identity if key in saved}, identity):
        raise changed_run_error(work.path, changes)
    folder = Path(config.swivel.shards or work.prepared)
    manifest = _prepare(config, folder, resumes=bool(saved))
    with explain_damage(folder):
        words, identity["the text's checksum"] = manifest["words"], manifest["digest"]
    if changes := describe_changes(saved, identity):
        raise changed_run_error(work.path, changes)
    if not saved:
        _check_disk(config, work, words)
    return EmbedPlan(config, work, folder, words, identity)


def _prepare(config: EmbedConfig, folder: Path, resumes: bool) -> dict[str, Any]:
    """Lock only to write: finished shards may serve several runs at once, or be on a read-only disk."""
    has_input = config.input or config.swivel.glove_counts
    will_write = config.swivel.shards and has_input and not read_manifest(folder, KIND)
    with lock_folder(folder, "nmt-embed", "swivel.shards") if will_write else nullcontext():
        return prepare(config, folder, resumes)


def _check_disk(config: EmbedConfig, work: WorkFolder, words: int) -> None:
    """The last checkpoint is still on disk while the output is written."""
    is_plain_text = not is_binary(output := str(config.output)) and not output.endswith((".gz", ".bz2", ".xz", ".zst"))
    needed = words * config.dim * (4 * _METHODS[config.method].saved_tables + (12 if is_plain_text else 4))
    if needed > (free := shutil.disk_usage(work.path).free):
        raise UserError(
            f"{output} and its checkpoint need {needed / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB free; "
            "make room, and run the same command again"
        )


@explain_cuda_errors()
def _train(plan: EmbedPlan, ranks: Ranks) -> None:
    retain_freed_memory()
    try:
        with use_device(ranks.device, "auto"), nullcontext() if ranks.is_main else errors_only():
            ranks.run_and_gather(partial(_check_memory, plan, ranks))
            method: Any = ranks.run_on_all(lambda: _METHODS[plan.config.method](plan.config, plan.prepared, ranks))
            TrainingLoop(plan.config, method, plan.work, plan.identity, ranks).run()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"{plan.words:,} vectors do not fit in memory; {_MEMORY_HINT}") from None


def _check_memory(plan: EmbedPlan, ranks: Ranks) -> None:
    floats = _METHODS[plan.config.method].floats_per_rank(plan.prepared, plan.config.dim, ranks.world_size)
    needed, free = 4 * floats * len(ranks.local_ranks), available_memory()
    if ranks.device.type == "cpu" and needed > free:
        raise UserError(f"the vectors need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free; {_MEMORY_HINT}")


def _write(plan: EmbedPlan) -> None:
    """Stream the vectors from the last checkpoint. If this fails, the same command retries it."""
    config = plan.config
    with explain_damage(plan.prepared):
        words = WordVocab.load(plan.prepared).words

    def rows(batches: Iterator[torch.Tensor]) -> Iterator[np.ndarray]:
        for batch in batches:
            if not batch.abs().max() < _DIVERGED_VALUE:
                raise divergence_error(plan.work)
            yield from batch[:, : config.dim].numpy()

    state, tensors = plan.work.latest()
    if not state["is_finished"]:  # a signal stopped the run, and the caller's own handler did not raise
        raise KeyboardInterrupt
    vectors = rows(_METHODS[config.method].vectors(tensors, len(words), plan.prepared))
    write_vectors(str(config.output), len(words), config.dim, zip(words, vectors, strict=True))
    tensors.clear()  # Windows cannot delete a file that is mapped
    plan.work.clear()
    log.info(f"{config.output} holds {len(words):,} vectors of {config.dim} dimensions.")
