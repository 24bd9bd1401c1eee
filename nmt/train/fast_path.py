"""Choosing how a run computes its steps. On a GPU, each part that is left unset is on wherever it is safe and pays."""

import numpy as np
import torch
from torch import Tensor, nn

from nmt.data.batch import Batch, TokenPairs
from nmt.data.store import Sentences
from nmt.errors import one_line
from nmt.log import log
from nmt.models.layers import BackendModule
from nmt.ops.backend import REFERENCE, Backend
from nmt.ops.compared import MismatchError
from nmt.parallel.devices import is_out_of_memory
from nmt.parallel.ranks import Ranks
from nmt.train.arithmetic import without_fused_rnns
from nmt.train.config import LoopConfig
from nmt.train.feed import Batching
from nmt.train.layering import unwrap_layers, wrap_layers
from nmt.train.memory import affordable_tokens
from nmt.train.replay import can_replay, is_built_in
from nmt.train.schedule import Clock
from nmt.train.updater import Updater

_MICRO_BATCH_TOKENS = {"cpu": 4096, "cuda": 16_384}
_GPU = "cuda"
_CHECKED_TOKENS, _CHECKED_LENGTH = 512, 40
_NOISE_FACTOR, _OWN_SHARE, _WHOLE_SHARE = 4, 0.01, 1e-4  # of the plain path's error, a gradient's norm, and all's
_SECONDS_WORTH_COMPILING = 180
_FLOPS, _SHORTEST_STEP = 3e14, 0.005  # a fast GPU's, so that a run's length is not overestimated


def default_batching(loop: LoopConfig, tokens: int, device: torch.device) -> Batching:
    return Batching(min(loop.micro_batch_tokens or _MICRO_BATCH_TOKENS[device.type], tokens))


def wants_graphs(loop: LoopConfig, model: nn.Module, dtype: torch.dtype, device: torch.device) -> bool:
    is_suited = device.type == _GPU and can_replay(model, dtype) and not loop.recompute
    return is_suited if loop.cuda_graphs is None else loop.cuda_graphs


def speed_up(
    updater: Updater, loop: LoopConfig, pairs: TokenPairs, tokens: int, ranks: Ranks, spent: float
) -> Batching:
    """Gives the model its backend, and wraps its layers. `tokens` are an update's, and `spent` is of the budget."""
    model, batching, share = updater.model, default_batching(loop, tokens, ranks.device), tokens // ranks.count
    if ranks.device.type == _GPU and is_built_in(model):
        is_varlen = model.takes_varlen and loop.skip_padding is not False
        if is_varlen or not (updater.dtype == torch.float16 or model.head.reads_memory):  # else no kernel serves
            wrap_layers(model, loop.recompute, compiles=False)
            is_varlen &= _use_kernels(updater, _short_pairs(pairs, batching.micro_tokens), is_varlen)
            unwrap_layers(model)
        micro_tokens = batching.micro_tokens
        if micro_tokens < tokens and not (loop.micro_batch_tokens or loop.recompute):
            micro_tokens = max(min(affordable_tokens(updater, pairs), tokens), micro_tokens)
        batching = Batching(micro_tokens, is_varlen)
    if ranks.device.type == _GPU and loop.skip_padding and not batching.is_varlen:
        log.warning("train.skip_padding has no effect on this model on a GPU.")
    wrap_layers(model, loop.recompute, bool(loop.compile))
    if loop.compile is None and batching.is_varlen and not loop.recompute:
        step = max(6 * sum(map(Tensor.numel, model.parameters())) * share / _FLOPS, _SHORTEST_STEP)
        steps = (1 - spent) / Clock(1, tokens / len(pairs.target.tokens), step).spent(loop)
        if steps * step > _SECONDS_WORTH_COMPILING:
            _try_compiling(updater, _first_batch(pairs, min(batching.micro_tokens, share), updater.device))
    return batching


def _first_batch(pairs: TokenPairs, tokens: int, device: torch.device) -> Batch:
    """The compiler tunes its kernels for the first size that it meets."""
    rows = np.arange(min(len(pairs), tokens))
    return pairs.batch(rows[: max(np.searchsorted(pairs.widths(rows).cumsum(), tokens), 1)], device, is_varlen=True)


def _short_pairs(pairs: TokenPairs, micro_tokens: int) -> TokenPairs:
    """The starts of the first few, so that the check takes less memory than a step."""
    rows = np.arange(min(len(pairs), max(min(micro_tokens, _CHECKED_TOKENS) // _CHECKED_LENGTH, 1)))
    sides = (
        ([ids[:_CHECKED_LENGTH] for ids in side.lists(rows)], side.vocabulary) for side in (pairs.source, pairs.target)
    )
    return TokenPairs(*(Sentences.from_ids(*side) for side in sides))


def _try_compiling(updater: Updater, batch: Batch) -> None:
    log.info("Compiling the layers, which takes up to a minute the first time. train.compile=false skips it.")
    wrap_layers(model := updater.model.train(), recomputes=False, compiles=True)
    try:
        updater.loss(batch, alone=True).total.backward()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        unwrap_layers(model)
        log.warning(f"Training goes on without torch.compile: {one_line(error)}")
    model.zero_grad()


def _use_kernels(updater: Updater, pairs: TokenPairs, is_varlen: bool) -> bool:
    """Only if, without dropout, they come about as close to fp32's loss and gradients as the plain path does."""
    model, rows = updater.model, np.arange(len(pairs))

    def errors(exact: list[Tensor], is_varlen: bool) -> Tensor:
        found = _loss_and_gradients(model, pairs.batch(rows, updater.device, is_varlen=is_varlen), updater.dtype)
        torch._foreach_sub_(found, exact)
        return _norms(found)

    try:
        from nmt.ops.cuda.backend import TritonTrainingBackend

        norms = _norms(exact := _loss_and_gradients(model, pairs.batch(rows, updater.device), torch.float32))
        allowed = _NOISE_FACTOR * errors(exact, False) + _OWN_SHARE * norms + _WHOLE_SHARE * norms[1:].norm()
        _set_backend(model, TritonTrainingBackend())
        if not ((errors(exact, is_varlen) <= allowed) | ~allowed.isfinite()).all():  # the plain path may overflow too
            raise MismatchError("their loss or gradients differ from the reference's")
    except Exception as error:  # Triton may be missing, lack a C compiler, or not know this GPU
        log.warning(f"Training runs in plain PyTorch, without the faster Triton kernels: {one_line(error)}")
        _set_backend(model, REFERENCE)
        return False
    return True


def _loss_and_gradients(model: nn.Module, batch: Batch, dtype: torch.dtype) -> list[Tensor]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with without_fused_rnns():  # cuDNN's have no gradient outside training
        with torch.autocast(batch.source.device.type, dtype, enabled=dtype != torch.float32):
            loss = model.eval()(batch, 0.1).total
        return [loss.detach(), *torch.autograd.grad(loss, weights, materialize_grads=True)]


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


def _set_backend(model: nn.Module, backend: Backend) -> None:
    for module in model.modules():
        if isinstance(module, BackendModule):
            module.backend = backend
