"""One optimizer update: gradient accumulation over micro-batches, mixed precision, clipping and the step."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from nmt.data.batch import Batch
from nmt.models.contract import Loss, Model
from nmt.models.lstm import LSTM
from nmt.models.weights import distinct_weights, load_weights
from nmt.ops.cpu.gemm import prepack_cache
from nmt.parallel.ranks import Ranks, data_parallel
from nmt.train.optim.config import BuiltInOptimizerConfig, CustomOptimizerConfig, OptimizerConfig
from nmt.train.optim.custom import CustomOptimizer
from nmt.train.optim.zero import ZeroSharding
from nmt.train.perf.cuda_graphs import PASSES_TO_CAPTURE, graphed_model

_BROADCAST_INTERVAL = 16  # updates between broadcasts of rank 0's weights, if the ranks may drift apart


class UpdateResult(NamedTuple):
    """The tensors are scalars that the device may still be computing."""

    skipped: Tensor  # 1 if the gradient was not finite, and the weights were left alone; else 0
    metrics: dict[str, Tensor]  # sums over this rank's tokens
    graph_padding: int  # positions that were added to the batches, for CUDA graphs


def needs_loss_scale(model: Model, dtype: torch.dtype, device: torch.device) -> bool:
    """Under bf16 autocast, cuDNN's RNNs run in fp16, where gradients underflow. The built-in LSTM avoids that."""
    has_rnn = not isinstance(model, LSTM) and any(isinstance(module, torch.nn.RNNBase) for module in model.modules())
    return dtype == torch.float16 or (dtype == torch.bfloat16 and device.type == "cuda" and has_rnn)


def with_validated_weights(state: dict[str, Any], validated: dict[str, Tensor]) -> dict[str, Any]:
    """A checkpoint's "weights" are what its scores describe. Those that a callback has changed since go beside them."""
    changed = {name: one for name, one in state["weights"].items() if not torch.equal(one.cpu(), validated[name])}
    return state | {
        "weights": state["weights"] | {name: validated[name].clone() for name in changed},
        "changed": changed,
    }


class Updater:
    """Updates the weights, which stay in fp32 while GEMMs run in `dtype`.

    An update never syncs with a GPU, except with YellowFin or a user's optimizer: even a non-finite gradient is
    skipped on the device.
    DDP gives every rank the whole gradient, so clipping and skipping need no further communication.
    """

    def __init__(
        self,
        model: Model,
        config: OptimizerConfig,
        smoothing: float,
        dtype: torch.dtype,
        use_graphs: bool = False,
        has_callbacks: bool = False,
    ) -> None:
        """A callback may unfreeze weights, so the optimizer then gets all. It skips those that have no gradient."""
        self.model, self.config, self.dtype, self._label_smoothing = model, config, dtype, smoothing
        self._parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if has_callbacks:  # they come last, because YellowFin keeps its tuner with the first weight
            self._parameters |= {name: one for name, one in model.named_parameters() if one.is_floating_point()}
        self.device = next(iter(self._parameters.values())).device
        self.graphed = graphed_model(model, dtype, self.device) if use_graphs else None
        self._module = self.graphed or model
        self.warmup_passes = PASSES_TO_CAPTURE if self.graphed else 1
        self._custom = CustomOptimizer(config, model) if isinstance(config, CustomOptimizerConfig) else None
        if self._custom:
            self._optimizer, self.lr_scales = self._custom.optimizer, self._custom.lr_scales
        else:
            assert isinstance(config, BuiltInOptimizerConfig)
            self._optimizer = config.optimizer_for(model, list(self._parameters.values()), dtype)
            self.lr_scales = [1.0] * len(self._optimizer.param_groups)  # each group's factor on the schedule
        self._is_fused = not self._custom and bool(self._optimizer.defaults.get("fused"))
        self.lr, self._lr_tensor = 0.0, torch.zeros((), dtype=torch.float32, device=self.device)
        self.grad_norm = torch.zeros((), device=self.device) if has_callbacks else None  # the last, before clipping
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=needs_loss_scale(model, dtype, self.device))
        self._ddp: DistributedDataParallel | None = None
        self._zero: ZeroSharding | None = None
        self._remote_weights: set[Tensor] = set()  # those that ZeRO gives to other ranks
        self._may_drift, self._updates = False, 0
        self._frozen: dict[str, tuple[Tensor, Tensor]] = {}  # rows and their values, by parameter name

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._optimizer

    def distribute(self, ranks: Ranks, uses_every_parameter: bool) -> None:
        """Wrap the model in DDP, which broadcasts rank 0's weights, and shard the optimizer (ZeRO) if it helps."""
        self._ddp = data_parallel(self._module, ranks, uses_every_parameter)
        if self.device.type in self.config.sharded_on and len(ranks.local_ranks) > 1:
            self._zero = ZeroSharding([group["params"] for group in self._optimizer.param_groups], ranks)
            self._remote_weights = self._zero.remote_weights
        self._may_drift = not (self.config.is_bitwise_portable or ranks.is_single_node)

    def follow_frozen_weights(self, ranks: Ranks) -> None:
        """All ranks must call this when `requires_grad` has changed, since DDP reads it only once."""
        if self._custom:
            self._custom.check_coverage()
        if self._ddp:
            self._ddp._remove_autograd_hooks()
            # Looking for unused parameters also fixes the order of the buckets, so a resumed run rounds alike.
            self._ddp = data_parallel(self._module, ranks, uses_every_parameter=False)

    def freeze(self, rows_by_name: dict[str, Tensor]) -> None:
        """Freeze these rows of these parameters at their current values."""
        on_device = {name: rows.to(self.device) for name, rows in rows_by_name.items() if name in self._parameters}
        self._frozen = {name: (rows, self._parameters[name].detach()[rows]) for name, rows in on_device.items()}

    @property
    def buffers_to_allocate(self) -> int:
        """The number of state tensors per weight that the optimizer has yet to allocate."""
        return 0 if any(self._optimizer.state.values()) else self.config.buffers

    def log_values(self) -> dict[str, float]:
        """Return the last update's learning rate, and any other value that the optimizer tunes."""
        return self.config.log_values(self._optimizer.param_groups[0] | {"lr": self.lr * self.lr_scales[0]})

    def loss(self, batch: Batch, alone: bool = False) -> Loss:
        """Compute the loss. Its backward pass all-reduces gradients, unless `alone` bypasses DDP and CUDA graphs."""
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return (self.model if alone else self._ddp or self._module)(batch, self._label_smoothing)

    def update(self, micro_batches: Sequence[Batch], lr: float, weight: float | None = None) -> UpdateResult:
        """Take one step on `weight` times the summed loss. The default weight gives the mean loss per token."""
        self.model.train()
        if weight is None:
            weight = 1 / sum(batch.target_tokens for batch in micro_batches)
        padding = self._graph_padding
        with prepack_cache():
            sums = self._accumulate(micro_batches, weight)
        self.lr = lr
        self._lr_tensor.fill_(lr)  # a CUDA graph reads it from here
        with record_function("optimizer"):
            skipped = self.graphed.step(self._step) if self.graphed and self._is_fused else self._step()
            self._optimizer.zero_grad()
        with record_function("weight exchange"):
            self._exchange_weights()
        return UpdateResult(skipped, sums, self._graph_padding - padding)

    @property
    def _graph_padding(self) -> int:
        return self.graphed.graph_padding if self.graphed else 0

    def _exchange_weights(self) -> None:
        if self._zero:
            self._zero.all_gather()
        self._updates += 1
        if self._ddp and self._may_drift and self._updates % _BROADCAST_INTERVAL == 0:
            for parameter in self._parameters.values():
                torch.distributed.broadcast(parameter.detach(), group=self._ddp.process_group, group_src=0)

    def _accumulate(self, micro_batches: Sequence[Batch], weight: float) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        for number, batch in enumerate(micro_batches, 1):
            with nullcontext() if self._ddp is None or number == len(micro_batches) else self._ddp.no_sync():
                with record_function("forward"):
                    total, metrics = self.loss(batch)
                # A non-finite loss makes the factor NaN, and with it every rank's gradient, so all skip the update.
                with record_function("backward"):
                    self._scaler.scale(total * (weight + 0 * total.detach().float())).backward()
            for name, value in metrics.items():
                sums[name] = value.detach().float() + sums.get(name, 0)
        return sums

    def _step(self, is_captured: bool = False) -> Tensor:
        optimizer, weights = self._optimizer, list(self._parameters.values())
        self._scaler.unscale_(optimizer)
        for name, (rows, _) in self._frozen.items():
            if (gradient := self._parameters[name].grad) is not None:
                gradient.index_fill_(0, rows, 0)
        norm = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None], foreach=True)
        if self.grad_norm is not None:
            self.grad_norm.copy_(norm)  # in place, so that a CUDA graph's replay writes it too
        skipped = (~norm.isfinite()).float()
        for weight in self._remote_weights:  # ZeRO: the optimizer neither updates these nor keeps state for them
            weight.grad = None
        if self.config.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self.config.clip_norm, norm, foreach=True)
        lr = self._lr_tensor if self._is_fused else self.lr
        for group, scale in zip(optimizer.param_groups, self.lr_scales, strict=True):
            group["lr"] = self.config.group_lr(lr if scale == 1 else lr * scale, group)
        if self._is_fused:
            for group in optimizer.param_groups:
                group["capturable"] = is_captured
            # GradScaler's protocol: with this flag set, a fused optimizer skips the step on the device.
            vars(optimizer)["found_inf"] = skipped
            optimizer.step()
        elif not skipped:
            self._custom.step(is_distributed=bool(self._ddp)) if self._custom else optimizer.step()
        for name, (rows, values) in self._frozen.items():  # weight decay changes them even without a gradient
            self._parameters[name].detach().index_copy_(0, rows, values)
        self._scaler.update()
        return skipped

    def state_dict(self) -> dict[str, Any]:
        """Optimizer state is keyed by parameter name, without hyperparameters, which come from the config.

        All ranks must call this. Rank 0 gets the complete state, which is the same for any world size.
        """
        return {
            "weights": distinct_weights(self.model),
            "optimizer": self._custom.state_dict() if self._custom else self._optimizer_state(),
            "scaler": self._scaler.state_dict(),
            "frozen": {name: rows for name, (rows, _) in self._frozen.items()},
        }

    def _optimizer_state(self) -> dict[str, Any]:
        states, remote = self._optimizer.state, self._remote_weights
        local = {name: states.get(weight, {}) for name, weight in self._parameters.items() if weight not in remote}
        return self._zero.consolidate(local) if self._zero else local

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_weights(self.model, state["weights"] | state.get("changed", {}))
        self.freeze(state["frozen"])
        (self._custom.load_state_dict if self._custom else self._load_optimizer_state)(state["optimizer"])
        if state["scaler"]:  # empty if the run was not in fp16 then
            self._scaler.load_state_dict(state["scaler"])

    def _load_optimizer_state(self, states: dict[str, Any]) -> None:
        for name, weight in self._parameters.items():
            saved = {} if weight in self._remote_weights else states.get(name, {})
            moved = {key: value.to(self.device) for key, value in saved.items() if isinstance(value, Tensor)}
            self._optimizer.state[weight] = saved | moved
