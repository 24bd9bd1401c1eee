"""One update of the weights: accumulation, mixed precision, clipping and Adam."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nmt.data.batch import Batch
from nmt.models.contract import Model
from nmt.models.weights import distinct_weights, load_weights
from nmt.train.config import AdamConfig


class Updater:
    """Owns the weights, which stay in fp32 whatever `dtype` the products are computed in."""

    def __init__(self, model: Model, config: AdamConfig, label_smoothing: float, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self._clip_norm, self._label_smoothing = config.clip_norm, label_smoothing
        self._parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        weights = list(self._parameters.values())
        self.device = weights[0].device
        self._optimizer = torch.optim.AdamW(
            [
                {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": config.weight_decay},
                {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
            ],
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            fused=True,
        )
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)

    def loss(self, batch: Batch) -> torch.Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.model(batch, self._label_smoothing)

    def update(self, micro_batches: Sequence[Batch], rate: float) -> float | None:
        """Returns the summed loss, or None if the gradient was not finite and the weights were left alone."""
        self.model.train()
        tokens = sum(batch.target_tokens for batch in micro_batches)
        total = torch.zeros((), device=self.device)
        for batch in micro_batches:
            loss = self.loss(batch)
            self._scaler.scale(loss / tokens).backward()
            total += loss.detach()
        self._scaler.unscale_(self._optimizer)
        weights = list(self._parameters.values())
        norm = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None], foreach=True)
        summed_loss, gradient_norm = torch.stack([total, norm]).tolist()
        is_finite = math.isfinite(summed_loss + gradient_norm)
        if is_finite:
            if 0 < self._clip_norm < gradient_norm:
                torch.nn.utils.clip_grads_with_norm_(weights, self._clip_norm, norm, foreach=True)
            for group in self._optimizer.param_groups:
                group["lr"] = rate
            self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return summed_loss if is_finite else None

    def state_dict(self) -> dict[str, Any]:
        """Adam's moments go by parameter name, and its settings are left to the config."""
        return {
            "weights": distinct_weights(self.model),
            "optimizer": {name: self._optimizer.state.get(weight, {}) for name, weight in self._parameters.items()},
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_weights(self.model, state["weights"])
        for name, weight in self._parameters.items():
            self._optimizer.state[weight] = {key: x.to(self.device) for key, x in state["optimizer"][name].items()}
        if state["scaler"]:  # empty if the run was not in fp16 then
            self._scaler.load_state_dict(state["scaler"])
