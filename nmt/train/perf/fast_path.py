"""Choosing how a run computes its steps. On a GPU, each part that is left unset is on wherever it is safe and pays."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from nmt.data.batch import Batch, TokenPairs
from nmt.errors import one_line
from nmt.log import ANY_RANK, log
from nmt.models.layers.blocks import BackendModule
from nmt.ops.backend import REFERENCE, Backend
from nmt.parallel.ranks import Ranks
from nmt.train.config import LoopConfig
from nmt.train.loader import Batching
from nmt.train.optim.schedule import Progress
from nmt.train.perf.compile import wrap_layers
from nmt.train.perf.cuda_graphs import is_built_in, supports_graphs
from nmt.train.perf.memory import max_micro_batch_tokens
from nmt.train.perf.parity import ParityCheck
from nmt.train.updater import Updater

_MICRO_BATCH_TOKENS = {"cpu": 4096, "cuda": 16_384}
_GPU = "cuda"
_SECONDS_WORTH_COMPILING = 180
_FLOPS, _SHORTEST_STEP = 3e14, 0.005  # a fast GPU's, so that a run's length is not overestimated


def default_batching(loop: LoopConfig, tokens: int, device: torch.device) -> Batching:
    return Batching(min(loop.micro_batch_tokens or _MICRO_BATCH_TOKENS[device.type], tokens))


def should_use_graphs(loop: LoopConfig, model: nn.Module, dtype: torch.dtype, device: torch.device) -> bool:
    is_suited = device.type == _GPU and supports_graphs(model, dtype) and not loop.recompute
    return is_suited if loop.cuda_graphs is None else loop.cuda_graphs


def enable_fast_path(
    updater: Updater, loop: LoopConfig, pairs: TokenPairs, tokens: int, ranks: Ranks, spent: float
) -> Batching:
    """Gives the model its backend, and wraps its layers. `tokens` are an update's, and `spent` is of the budget."""
    model, batching = updater.model, default_batching(loop, tokens, ranks.device)
    if ranks.device.type != _GPU or not is_built_in(model):
        _warn_of_padding(loop, batching, ranks)
        wrap_layers(model, loop.recompute, bool(loop.compile))
        return batching
    parity = cache(partial(ParityCheck, model, updater.dtype, updater.device, pairs, batching.micro_tokens))
    wrap_layers(model, loop.recompute, compiles=False)
    is_varlen = model.supports_varlen and loop.skip_padding is not False
    if is_varlen or not (updater.dtype == torch.float16 or model.head.reads_memory):  # else no kernel serves
        is_varlen &= _use_kernels(updater, parity, is_varlen)
    if graphed := updater.graphed:
        graphed.reset(_works("CUDA graphs", lambda: parity()(graphed, is_varlen, updater.warmup_passes)))
    micro_tokens = batching.micro_tokens
    if micro_tokens < tokens and not (loop.micro_batch_tokens or loop.recompute):
        micro_tokens = max(min(max_micro_batch_tokens(updater, pairs), tokens), micro_tokens)
    _warn_of_padding(loop, batching := Batching(micro_tokens, is_varlen), ranks)
    share, may_compile = tokens // ranks.world_size, loop.compile is None and is_varlen and not loop.recompute
    if loop.compile or (may_compile and _is_long(model, loop, pairs, tokens, share, spent)):
        _compile(updater, parity, _first_batch(pairs, batching, share, updater.device), loop.recompute)
    return batching


def _warn_of_padding(loop: LoopConfig, batching: Batching, ranks: Ranks) -> None:
    if ranks.device.type == _GPU and loop.skip_padding and not batching.is_varlen:
        log.warning("train.skip_padding has no effect on this model on a GPU.")


def _is_long(model: nn.Module, loop: LoopConfig, pairs: TokenPairs, tokens: int, share: int, spent: float) -> bool:
    step = max(6 * sum(map(Tensor.numel, model.parameters())) * share / _FLOPS, _SHORTEST_STEP)
    steps = (1 - spent) / Progress(1, tokens / len(pairs.target.tokens), step).budget_used(loop)
    return steps * step > _SECONDS_WORTH_COMPILING


def _first_batch(pairs: TokenPairs, batching: Batching, share: int, device: torch.device) -> Batch:
    """The compiler tunes its kernels for the first size that it meets."""
    tokens = min(batching.micro_tokens, share)
    rows = np.arange(min(len(pairs), tokens))
    widths = pairs.widths(rows)
    sizes = widths.cumsum() if batching.is_varlen else np.maximum.accumulate(widths) * (rows + 1)
    return pairs.batch(rows[: max(np.searchsorted(sizes, tokens), 1)], device, is_varlen=batching.is_varlen)


def _works(part: str, trial: Callable[[], None]) -> bool:
    try:
        trial()
    except Exception as error:  # Triton may be missing, lack a C compiler, or not know this GPU
        log.warning(f"Training goes on without {part}: {one_line(error)}", extra=ANY_RANK)
        return False
    return True


def _use_kernels(updater: Updater, parity: Callable[[], ParityCheck], is_varlen: bool) -> bool:
    def trial() -> None:
        from nmt.ops.cuda.backend import TritonTrainingBackend

        check = parity()
        _set_backend(updater.model, TritonTrainingBackend())
        check(updater.model, is_varlen)

    if not (works := _works("the Triton kernels, in plain PyTorch", trial)):
        _set_backend(updater.model, REFERENCE)
    return works


def _compile(updater: Updater, parity: Callable[[], ParityCheck], batch: Batch, recomputes: bool) -> None:
    def trial() -> None:
        check = parity()
        wrap_layers(model, recomputes, compiles=True)
        check(model, batch.is_varlen)
        updater.loss(batch, alone=True).total.backward()

    model = updater.model
    log.info("Compiling the layers, which takes a minute or so the first time. train.compile=false skips it.")
    if not _works("torch.compile", trial):
        wrap_layers(model, recomputes, compiles=False)
    model.zero_grad()


def _set_backend(model: nn.Module, backend: Backend) -> None:
    for module in model.modules():
        if isinstance(module, BackendModule):
            module.backend = backend
