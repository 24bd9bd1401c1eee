"""Chooses how a run computes its steps. On a GPU, an option that is unset is on wherever it is safe and faster."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from nmt.data.batch import Batch, TokenPairs
from nmt.errors import one_line
from nmt.log import ANY_RANK, log
from nmt.models.layers.blocks import BackendModule
from nmt.models.transformer import Transformer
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
_MIN_SECONDS_TO_COMPILE = 180
_FLOPS, _MIN_STEP_SECONDS = 3e14, 0.005  # of a fast GPU, so that a run's length is not overestimated


def default_batching(loop: LoopConfig, tokens: int, device: torch.device) -> Batching:
    return Batching(min(loop.micro_batch_tokens or _MICRO_BATCH_TOKENS[device.type], tokens))


def should_use_graphs(loop: LoopConfig, model: nn.Module, dtype: torch.dtype, device: torch.device) -> bool:
    is_supported = device.type == _GPU and supports_graphs(model, dtype) and not loop.recompute
    return is_supported if loop.cuda_graphs is None else loop.cuda_graphs


def enable_fast_path(
    updater: Updater, loop: LoopConfig, pairs: TokenPairs, tokens: int, ranks: Ranks, used: float
) -> Batching:
    """Turn on the Triton kernels, CUDA graphs and torch.compile. A part that fails its parity check stays off.

    `tokens` is the size of an update, and `used` is the fraction of the training budget that is already spent.
    """
    model, batching = updater.model, default_batching(loop, tokens, ranks.device)
    if ranks.device.type != _GPU or not (is_built_in(model) or isinstance(model, Transformer)):
        _warn_if_padded(loop, batching, ranks)
        wrap_layers(model, loop.recompute, bool(loop.compile))
        return batching
    parity = cache(partial(ParityCheck, model, updater.dtype, updater.device, pairs, batching.micro_tokens))
    wrap_layers(model, loop.recompute, use_compile=False)
    is_varlen = model.supports_varlen and loop.skip_padding is not False
    if is_varlen or not (updater.dtype == torch.float16 or model.head.reads_memory):  # else no kernel applies
        is_varlen &= _use_kernels(updater, parity, is_varlen)
    if graphed := updater.graphed:
        graphed.reset(_try("CUDA graphs", lambda: parity()(graphed, is_varlen, updater.warmup_passes)))
    micro_tokens = batching.micro_tokens
    if micro_tokens < tokens and not (loop.micro_batch_tokens or loop.recompute):
        micro_tokens = max(min(max_micro_batch_tokens(updater, pairs), tokens), micro_tokens)
    _warn_if_padded(loop, batching := Batching(micro_tokens, is_varlen), ranks)
    rank_tokens, may_compile = tokens // ranks.world_size, loop.compile is None and is_varlen and not loop.recompute
    if loop.compile or (may_compile and _is_long(model, loop, pairs, tokens, rank_tokens, used)):
        _compile(updater, parity, _first_batch(pairs, batching, rank_tokens, updater.device), loop.recompute)
    return batching


def _warn_if_padded(loop: LoopConfig, batching: Batching, ranks: Ranks) -> None:
    if ranks.device.type == _GPU and loop.skip_padding and not batching.is_varlen:
        log.warning("train.skip_padding has no effect on this model on a GPU.")


def _is_long(model: nn.Module, loop: LoopConfig, pairs: TokenPairs, tokens: int, rank_tokens: int, used: float) -> bool:
    step = max(6 * sum(map(Tensor.numel, model.parameters())) * rank_tokens / _FLOPS, _MIN_STEP_SECONDS)
    steps = (1 - used) / Progress(1, tokens / len(pairs.target.tokens), step).budget_used(loop)
    return steps * step > _MIN_SECONDS_TO_COMPILE


def _first_batch(pairs: TokenPairs, batching: Batching, rank_tokens: int, device: torch.device) -> Batch:
    """A batch of the usual size, because the compiler tunes its kernels for the first size that it sees."""
    tokens = min(batching.micro_tokens, rank_tokens)
    rows = np.arange(min(len(pairs), tokens))
    widths = pairs.widths(rows)
    sizes = widths.cumsum() if batching.is_varlen else np.maximum.accumulate(widths) * (rows + 1)
    return pairs.batch(rows[: max(np.searchsorted(sizes, tokens), 1)], device, is_varlen=batching.is_varlen)


def _try(feature: str, enable: Callable[[], None]) -> bool:
    try:
        enable()
    except Exception as error:  # Triton may be missing, lack a C compiler, or not support this GPU
        log.warning(f"Training goes on without {feature}: {one_line(error)}", extra=ANY_RANK)
        return False
    return True


def _use_kernels(updater: Updater, parity: Callable[[], ParityCheck], is_varlen: bool) -> bool:
    def enable() -> None:
        from nmt.ops.cuda.backend import TritonTrainingBackend

        check = parity()
        _set_backend(updater.model, TritonTrainingBackend())
        check(updater.model, is_varlen)

    if not (is_enabled := _try("the Triton kernels, in plain PyTorch", enable)):
        _set_backend(updater.model, REFERENCE)
    return is_enabled


def _compile(updater: Updater, parity: Callable[[], ParityCheck], batch: Batch, recompute: bool) -> None:
    model = updater.model

    def enable() -> None:
        check = parity()
        wrap_layers(model, recompute, use_compile=True)
        check(model, batch.is_varlen)
        updater.loss(batch, alone=True).total.backward()

    log.info("Compiling the layers, which takes a minute or so the first time. train.compile=false skips it.")
    if not _try("torch.compile", enable):
        wrap_layers(model, recompute, use_compile=False)
    model.zero_grad()


def _set_backend(model: nn.Module, backend: Backend) -> None:
    for module in model.modules():
        if isinstance(module, BackendModule):
            module.backend = backend
