"""One update of the weights: accumulation, mixed precision, clipping and the optimizer's step."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nmt.data.batch import Batch
from nmt.models.contract import Loss, Model
from nmt.models.weights import distinct_weights, load_weights
from nmt.train.optimizers import OptimizerConfig


class Updater:
    """Owns the weights, which stay in fp32 whatever `dtype` the products are computed in."""

    def __init__(self, model: Model, config: OptimizerConfig, label_smoothing: float, dtype: torch.dtype) -> None:
        self.model, self.config, self.dtype = model, config, dtype
        self._label_smoothing = label_smoothing
        self._parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        weights = list(self._parameters.values())
        self.device = weights[0].device
        self._optimizer = config.build(
            [
                {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": config.weight_decay},
                {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
            ]
        )
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)

    def logged(self) -> dict[str, float]:
        """The last update's rate, and whatever else the optimizer has tuned."""
        return self.config.logged(self._optimizer.param_groups[0])

    def loss(self, batch: Batch) -> Loss:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.model(batch, self._label_smoothing)

    def update(self, micro_batches: Sequence[Batch], rate: float) -> dict[str, float] | None:
        """Returns the summed metrics, or None if the gradient was not finite and the weights were left alone."""
        self.model.train()
        tokens = sum(batch.target_tokens for batch in micro_batches)
        sums: dict[str, torch.Tensor] = {}
        for batch in micro_batches:
            loss = self.loss(batch)
            self._scaler.scale(loss.total / tokens).backward()
            for name, value in loss.metrics.items():
                sums[name] = value.detach().float() + sums.get(name, 0)
        self._scaler.unscale_(self._optimizer)
        weights = list(self._parameters.values())
        norm = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None], foreach=True)
        gradient_norm, *values = torch.stack([norm, *sums.values()]).tolist()
        metrics = dict(zip(sums, values, strict=True))
        is_finite = math.isfinite(metrics["loss"] + gradient_norm)
        if is_finite:
            if 0 < self.config.clip_norm < gradient_norm:
                torch.nn.utils.clip_grads_with_norm_(weights, self.config.clip_norm, norm, foreach=True)
            for group in self._optimizer.param_groups:
                group["lr"] = rate
            self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return metrics if is_finite else None

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state goes by parameter name, and its settings are left to the config."""
        return {
            "weights": distinct_weights(self.model),
            "optimizer": {name: self._optimizer.state.get(weight, {}) for name, weight in self._parameters.items()},
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_weights(self.model, state["weights"])
        for name, weight in self._parameters.items():
            self._optimizer.state[weight] = {
                key: value.to(self.device) if isinstance(value, torch.Tensor) else value
                for key, value in state["optimizer"].get(name, {}).items()
            }
        if state["scaler"]:  # empty if the run was not in fp16 then
            self._scaler.load_state_dict(state["scaler"])
