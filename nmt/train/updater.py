"""One update of the weights: accumulation, mixed precision, clipping and the optimizer's step."""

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
from nmt.ops.cpu.gemm import casting_once
from nmt.parallel.ranks import Ranks, data_parallel
from nmt.train.optim.config import OptimizerConfig
from nmt.train.optim.zero import ZeroSharding
from nmt.train.perf.cuda_graphs import PASSES_TO_CAPTURE, graphed_model

_UPDATES_BETWEEN_BROADCASTS = 16  # of the first rank's weights, where unlike devices could drift apart


class UpdateResult(NamedTuple):
    """Scalars that the device may still be computing."""

    skipped: Tensor  # 1 if the gradient was not finite, and the weights were left alone; else 0
    metrics: dict[str, Tensor]  # sums over this rank's tokens
    graph_padding: int  # positions that were added to the batches, for CUDA graphs


def needs_loss_scale(model: Model, dtype: torch.dtype, device: torch.device) -> bool:
    """Asked for bf16, autocast runs cuDNN's RNNs in fp16, where gradients underflow. Our own LSTM casts for itself."""
    has_rnn = not isinstance(model, LSTM) and any(isinstance(module, torch.nn.RNNBase) for module in model.modules())
    return dtype == torch.float16 or (dtype == torch.bfloat16 and device.type == "cuda" and has_rnn)


class Updater:
    """Owns the weights, which stay in fp32 whatever `dtype` the products are computed in."""

    def __init__(
        self,
        model: Model,
        config: OptimizerConfig,
        label_smoothing: float,
        dtype: torch.dtype,
        use_graphs: bool = False,
    ) -> None:
        self.model, self.config, self.dtype = model, config, dtype
        self._label_smoothing = label_smoothing
        self._parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.device = next(iter(self._parameters.values())).device
        self.graphed = graphed_model(model, dtype, self.device) if use_graphs else None
        self._own = self.graphed or model
        self.warmup_passes = PASSES_TO_CAPTURE if self.graphed else 1
        self._optimizer = config.build(config.groups(model, dtype))
        self._is_fused = bool(self._optimizer.defaults.get("fused"))
        self._rate, self._rate_on_device = 0.0, torch.zeros((), dtype=torch.float32, device=self.device)
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=needs_loss_scale(model, dtype, self.device))
        self._shared: DistributedDataParallel | None = None
        self._shards: ZeroSharding | None = None
        self._may_drift, self._updates = False, 0
        self._frozen: dict[str, tuple[Tensor, Tensor]] = {}  # rows and their values, by parameter name

    def distribute(self, ranks: Ranks, uses_every_parameter: bool) -> None:
        """Take the first rank's weights, and from now on update them together with the other ranks."""
        self._shared = data_parallel(self._own, ranks, uses_every_parameter)
        if self.device.type in self.config.sharded_on and len(ranks.local_ranks) > 1:
            self._shards = ZeroSharding([group["params"] for group in self._optimizer.param_groups], ranks)
        self._may_drift = not (self.config.rounds_alike or ranks.is_single_node)

    @property
    def _foreign(self) -> set[Tensor]:
        """The weights that other ranks update."""
        return self._shards.foreign if self._shards else set()

    def freeze(self, rows_by_name: dict[str, Tensor]) -> None:
        """Keep these rows of these parameters as they now are."""
        placed = {name: rows.to(self.device) for name, rows in rows_by_name.items() if name in self._parameters}
        self._frozen = {name: (rows, self._parameters[name].detach()[rows]) for name, rows in placed.items()}

    @property
    def buffers_to_allocate(self) -> int:
        """For each weight, by the optimizer's first step."""
        return 0 if any(self._optimizer.state.values()) else self.config.buffers

    def logged(self) -> dict[str, float]:
        """The last update's rate, and whatever else the optimizer has tuned."""
        return self.config.logged(self._optimizer.param_groups[0] | {"lr": self._rate})

    def loss(self, batch: Batch, alone: bool = False) -> Loss:
        """Its backward pass takes the mean gradient of all ranks, unless the plain model computes it `alone`."""
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return (self.model if alone else self._shared or self._own)(batch, self._label_smoothing)

    def update(self, micro_batches: Sequence[Batch], rate: float, weight: float | None = None) -> UpdateResult:
        """Lowers `weight` times the summed loss: by default, the mean loss. Only YellowFin waits for a GPU."""
        self.model.train()
        if weight is None:
            weight = 1 / sum(batch.target_tokens for batch in micro_batches)
        padding = self._graph_padding
        with casting_once():
            sums = self._accumulate(micro_batches, weight)
        self._rate = rate
        self._rate_on_device.fill_(rate)  # where a graph can read it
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
        if self._shards:
            self._shards.all_gather()
        self._updates += 1
        if self._shared and self._may_drift and self._updates % _UPDATES_BETWEEN_BROADCASTS == 0:
            for parameter in self._parameters.values():
                torch.distributed.broadcast(parameter.detach(), group=self._shared.process_group, group_src=0)

    def _accumulate(self, micro_batches: Sequence[Batch], weight: float) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        for number, batch in enumerate(micro_batches, 1):
            with nullcontext() if self._shared is None or number == len(micro_batches) else self._shared.no_sync():
                with record_function("forward"):
                    total, metrics = self.loss(batch)
                # A loss that is not finite spoils the factor, and so every rank's gradient, and all skip the update.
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
        skipped = (~norm.isfinite()).float()
        for weight in self._foreign:  # so the optimizer neither moves them nor keeps state for them
            weight.grad = None
        if self.config.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self.config.clip_norm, norm, foreach=True)
        for group in optimizer.param_groups:
            group["lr"], group["capturable"] = self._rate_on_device if self._is_fused else self._rate, is_captured
        # Given this flag, as GradScaler gives it, a fused optimizer skips the step on the device.
        vars(optimizer)["found_inf"] = skipped
        if self._is_fused or not skipped:
            optimizer.step()
        for name, (rows, values) in self._frozen.items():  # weight decay moves them even without a gradient
            self._parameters[name].detach().index_copy_(0, rows, values)
        self._scaler.update()
        return skipped

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state goes by parameter name, and its settings are left to the config.

        Every rank must call it, and only the first one's is whole.
        """
        states = self._optimizer.state
        own = {name: states.get(weight, {}) for name, weight in self._parameters.items() if weight not in self._foreign}
        return {
            "weights": distinct_weights(self.model),
            "optimizer": self._shards.consolidated(own) if self._shards else own,
            "scaler": self._scaler.state_dict(),
            "frozen": {name: rows for name, (rows, _) in self._frozen.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_weights(self.model, state["weights"])
        self.freeze(state.get("frozen", {}))
        for name, weight in self._parameters.items():
            saved = {} if weight in self._foreign else state["optimizer"].get(name, {})
            self._optimizer.state[weight] = {
                key: value.to(self.device) if isinstance(value, torch.Tensor) else value for key, value in saved.items()
            }
        if state["scaler"]:  # empty if the run was not in fp16 then
            self._scaler.load_state_dict(state["scaler"])
