"""Choosing how a run computes its steps. On a GPU, each part that is left unset is on wherever it is safe and pays."""

import numpy as np
import torch
from torch import Tensor, nn

from nmt.data.batch import Batch, TokenPairs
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
_CHECKED_TOKENS = 512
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
        is_varlen &= _use_kernels(updater, pairs, is_varlen)
        most = loop.micro_batch_tokens or max(affordable_tokens(updater, pairs), batching.micro_tokens)
        batching = Batching(min(most, tokens), is_varlen)
    wrap_layers(model, loop.recompute, bool(loop.compile))
    if loop.compile is None and batching.is_varlen and not loop.recompute:
        step = max(6 * sum(map(Tensor.numel, model.parameters())) * share / _FLOPS, _SHORTEST_STEP)
        steps = (1 - spent) / Clock(1, tokens / len(pairs.target.tokens), step).spent(loop)
        if steps * step > _SECONDS_WORTH_COMPILING:
            _try_compiling(updater, _first_batch(pairs, min(batching.micro_tokens, share), updater.device, True))
    return batching


def _first_batch(pairs: TokenPairs, tokens: int, device: torch.device, is_varlen: bool) -> Batch:
    rows = np.arange(min(len(pairs), tokens + 2))
    count = max(int(np.searchsorted(pairs.widths(rows).cumsum(), tokens)), 2)
    return pairs.batch(rows[:count], device, is_varlen=is_varlen)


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
    model = updater.model
    padded, own = (_first_batch(pairs, _CHECKED_TOKENS, updater.device, kind) for kind in (False, is_varlen))
    exact = _loss_and_gradients(model, padded, torch.float32)

    def errors(batch: Batch) -> Tensor:
        return _norms(torch._foreach_sub(_loss_and_gradients(model, batch, updater.dtype), exact))

    norms = _norms(exact)
    allowed = _NOISE_FACTOR * errors(padded) + _OWN_SHARE * norms + _WHOLE_SHARE * norms[1:].norm()
    try:
        from nmt.ops.cuda.backend import TritonTrainingBackend

        _set_backend(model, TritonTrainingBackend())
        if not ((errors(own) <= allowed) | ~allowed.isfinite()).all():  # the plain path may overflow too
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


def _norms(tensors: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


def _set_backend(model: nn.Module, backend: Backend) -> None:
    for module in model.modules():
        if isinstance(module, BackendModule):
            module.backend = backend
