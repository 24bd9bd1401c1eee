"""From a config to a file of vectors."""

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
from nmt.embed.loop import Loop, diverged
from nmt.embed.prepare import prepare
from nmt.embed.prepared import reading
from nmt.embed.skipgram.model import SkipGram
from nmt.embed.swivel.model import Swivel, describe_epoch
from nmt.embed.swivel.shards import Shards
from nmt.embed.vocabulary import Words
from nmt.embed.work_folder import WorkFolder, another_run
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
_FIXED_KEYS = (
    *("method", "dim", "epochs", "lr", "seed", "swivel.optimizer", "swivel.weighting", "swivel.empty_samples"),
    *("skipgram.negatives", "skipgram.noise", "skipgram.batch_size", "skipgram.subsample"),
)
_LARGEST_NUMBER = 1000  # in a vector, unless training has diverged
_LESS_MEMORY = "lower dim or max_words, or give swivel more devices"


@dataclass(frozen=True)
class Plan:
    config: EmbedConfig
    work: WorkFolder
    prepared: Path  # the tokens or the shards
    words: int
    identity: dict[str, Any]  # what a checkpoint says of its run


def fit_vectors(config: EmbedConfig) -> Path:
    """Train vectors, or resume their run, and return `config.output`. Without one, count, and return the shards."""
    check_config(config)
    config = config.completed()
    if is_under_torchrun():
        with torchrun_ranks(config.devices) as ranks, ExitStack() as claim:
            if plan := ranks.run_on_main(partial(_claim_and_plan, config, claim)):  # rank 0's options count
                _train(plan, ranks)
                ranks.run_on_main(partial(_write, plan))
    else:
        devices = choose_devices(config.devices)
        with ExitStack() as claim:
            if plan := _claim_and_plan(config, claim):
                run_ranks(partial(_train, plan), devices)
                _write(plan)
    return Path(config.output or config.swivel.shards or "")


def _claim_and_plan(config: EmbedConfig, claim: ExitStack) -> Plan | None:
    """None, if counting was all that was asked for."""
    if not config.output:
        _prepare(config, folder := Path(config.swivel.shards or ""), resumes=False)
        log.info(f"{folder} holds the counts. {describe_epoch(Shards(folder), config)} with dim={config.dim}.")
        return None
    work = WorkFolder(str(config.output), config.method)
    claim.enter_context(work.claimed())
    saved = work.checkpoints.identity() or {}
    identity = {key: value for key, _, value in walk_options(config) if key in _FIXED_KEYS}
    identity["window"] = config.window if config.method == "skipgram" else None  # else it is in the shards
    _refuse_changes(work, {key: saved[key] for key in identity if key in saved}, identity)
    folder = Path(config.swivel.shards or work.prepared)
    manifest = _prepare(config, folder, resumes=bool(saved))
    with reading(folder):
        words, identity["the text's checksum"] = manifest["words"], manifest["digest"]
    _refuse_changes(work, saved, identity)
    if not saved:
        _check_disk(config, work, words)
    return Plan(config, work, folder, words, identity)


def _prepare(config: EmbedConfig, folder: Path, resumes: bool) -> dict[str, Any]:
    """Finished shards are only read, so they may serve several runs at once, or lie on a read-only disk."""
    will_write = config.swivel.shards and (config.input or config.swivel.glove_counts) and not Shards.are_in(folder)
    with lock_folder(folder, "nmt-embed", "swivel.shards") if will_write else nullcontext():
        return prepare(config, folder, resumes)


def _refuse_changes(work: WorkFolder, saved: dict[str, Any], identity: dict[str, Any]) -> None:
    if changes := describe_changes(saved, identity):
        raise another_run(work.path, changes)


def _check_disk(config: EmbedConfig, work: WorkFolder, words: int) -> None:
    """The last checkpoint lies beside the output as that is written."""
    is_plain_text = not is_binary(output := str(config.output)) and not output.endswith((".gz", ".bz2", ".xz", ".zst"))
    needed = words * config.dim * (4 * _METHODS[config.method].saved_tables + (12 if is_plain_text else 4))
    if needed > (free := shutil.disk_usage(work.path).free):
        raise UserError(
            f"{output} and its checkpoint need {needed / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB free; "
            "make room, and run the same command again"
        )


@explain_cuda_errors()
def _train(plan: Plan, ranks: Ranks) -> None:
    retain_freed_memory()
    try:
        with use_device(ranks.device, "auto"), nullcontext() if ranks.is_main else errors_only():
            ranks.run_and_gather(partial(_check_memory, plan, ranks))
            method: Any = ranks.run_on_all(lambda: _METHODS[plan.config.method](plan.config, plan.prepared, ranks))
            Loop(plan.config, method, plan.work, plan.identity, ranks).run()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"{plan.words:,} vectors do not fit in memory; {_LESS_MEMORY}") from None


def _check_memory(plan: Plan, ranks: Ranks) -> None:
    numbers = _METHODS[plan.config.method].numbers_held(plan.prepared, plan.config.dim, ranks.world_size)
    needed, free = 4 * numbers * len(ranks.local_ranks), available_memory()
    if ranks.device.type == "cpu" and needed > free:
        raise UserError(f"the vectors need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free; {_LESS_MEMORY}")


def _write(plan: Plan) -> None:
    """From the last checkpoint, a few vectors at a time. If this fails, the same command tries it again."""
    config = plan.config
    with reading(plan.prepared):
        words = Words.load(plan.prepared).names

    def rows(bands: Iterator[torch.Tensor]) -> Iterator[np.ndarray]:
        for band in bands:
            if not band.abs().max() < _LARGEST_NUMBER:
                raise diverged(plan.work)
            yield from band[:, : config.dim].numpy()

    state, tensors = plan.work.latest()
    if not state["is_finished"]:  # the program has its own answer to the signal that stopped the run
        raise KeyboardInterrupt
    vectors = rows(_METHODS[config.method].vectors(tensors, len(words), plan.prepared))
    write_vectors(str(config.output), len(words), config.dim, zip(words, vectors, strict=True))
    tensors.clear()  # Windows cannot delete a file that is mapped
    plan.work.clear()
    log.info(f"{config.output} holds {len(words):,} vectors of {config.dim} dimensions.")
