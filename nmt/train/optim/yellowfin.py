"""YellowFin (Zhang and Mitliagkas, 2017): momentum SGD that tunes its own learning rate and momentum."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

_EPS = 1e-6
_INITIAL_LR = 1e-4
_MAX_FIRST_STEP, _MAX_STEP = 0.1, 100.0  # limits on the learning rate times the gradient norm
_MAX_NORM = 1e60  # above any fp32 gradient, yet its fourth power fits a double
_OUTLIER = 10  # times the usual norm
_SHARED_OPTIONS = ("beta", "window", "adaptive_clip")


class YellowFin(torch.optim.Optimizer):
    """One rate and one momentum are tuned for all parameters, from the gradients alone.

    The rate is inversely proportional to the squared gradient, so the loss should be an unscaled mean. A step whose
    gradient is not finite is skipped. After a step, each group has its `tuned_lr` and `momentum`.

    Args:
        lr: a factor on the tuned rate. It may differ between groups, and schedulers act on it.
        beta: the decay of the running statistics.
        window: the steps over which the range of curvature is taken. The rate rises over the first ten windows.
        nesterov: use Nesterov's update, which the tuner's analysis does not cover. It may differ between groups.
        weight_decay: an L2 penalty that the statistics do not see. It may differ between groups.
        adaptive_clip: clip the gradient to the largest of recent norms.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        beta: float = 0.999,
        window: int = 20,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        adaptive_clip: bool = True,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and 0 <= beta < 1 and window >= 1):
            raise ValueError("YellowFin needs lr >= 0, weight_decay >= 0, 0 <= beta < 1 and window >= 1")
        shared = {"beta": beta, "window": window, "adaptive_clip": adaptive_clip}
        super().__init__(params, {"lr": lr, "nesterov": nesterov, "weight_decay": weight_decay, **shared})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name in _SHARED_OPTIONS:
            if param_group.get(name, self.defaults[name]) != self.defaults[name]:
                raise ValueError(f"all groups share one tuner, so give {name} to YellowFin itself")
        super().add_param_group({"tuned_lr": 0.0, "momentum": 0.0} | param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._step()
        return loss

    @torch.no_grad()
    def _step(self) -> None:
        weights = [weight for group in self.param_groups for weight in group["params"]]
        gradients = {weight: weight.grad.to_dense() for weight in weights if weight.grad is not None}
        if not gradients or not (norm := _norm(list(gradients.values()))) < _MAX_NORM:
            return
        for weight in gradients:
            if "velocity" not in (state := self.state[weight]):
                state |= {"velocity": torch.zeros_like(weight), "mean": torch.zeros_like(weight)}
            if weight.element_size() < 4:  # in half precision, a slow moving average never changes
                state["mean"] = state["mean"].float()
        # As in torch's LBFGS, global state is kept with the first parameter. Loading never casts plain floats.
        tuner, settings = _Tuner(**self.state[weights[0]].get("tuner", {})), self.param_groups[0]
        if tuner.steps == 1 and 0 < _OUTLIER * norm < tuner.usual_norm:
            tuner = _Tuner()  # the first gradient was an outlier, and had nothing to be clipped against
        limit = tuner.usual_norm if settings["adaptive_clip"] else math.inf
        if norm > 0:  # a zero gradient says nothing of the curvature, and would send the rate up to 1 / eps
            clipped_norm, beta = min(norm, _OUTLIER * limit), settings["beta"]
            keep, add = beta if tuner.steps else 0, (1 - beta) * clipped_norm / norm
            mean_norm = self._update_means(weights, gradients, keep, add)
            tuner.observe(clipped_norm, mean_norm, beta, settings["window"])
        self.state[weights[0]]["tuner"] = vars(tuner)
        max_step = _MAX_STEP if tuner.steps > 1 else _MAX_FIRST_STEP
        scale = min(norm, limit, max_step / max(tuner.rate, _EPS)) / norm if norm else 1.0
        for group in self.param_groups:
            group["tuned_lr"], group["momentum"] = group["lr"] * tuner.rate, tuner.momentum
            self._update(group, gradients, scale)

    def _update_means(self, weights: list[Tensor], gradients: dict[Tensor, Tensor], keep: float, add: float) -> float:
        """Update the mean gradient and return its norm. A missing gradient counts as zero."""
        means = [self.state[weight]["mean"] for weight in weights if "mean" in self.state[weight]]
        torch._foreach_mul_(means, keep)
        present = [self.state[weight]["mean"] for weight in gradients]
        torch._foreach_add_(present, list(gradients.values()), alpha=add)
        return _norm(means)

    def _update(self, group: dict[str, Any], all_gradients: dict[Tensor, Tensor], scale: float) -> None:
        if not (weights := [weight for weight in group["params"] if weight in all_gradients]):
            return
        gradients = [all_gradients[weight] for weight in weights]
        velocities = [self.state[weight]["velocity"] for weight in weights]
        rate, momentum, decay = group["tuned_lr"], group["momentum"], group["weight_decay"]
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(velocities, gradients, alpha=scale)
        if decay:
            torch._foreach_add_(velocities, weights, alpha=decay)
        if group["nesterov"]:
            torch._foreach_mul_(weights, 1 - rate * decay)
            torch._foreach_add_(weights, gradients, alpha=-rate * scale)
        torch._foreach_add_(weights, velocities, alpha=-rate * (momentum if group["nesterov"] else 1))


def _norm(tensors: list[Tensor]) -> float:
    """The total norm, with one device sync however many tensors there are."""
    norm = torch.nn.utils.get_total_norm(tensors).item()
    if math.isinf(norm):  # it may be only the squares that overflowed
        norm = torch.nn.utils.get_total_norm([tensor.double() for tensor in tensors]).item()
    return norm


@dataclass
class _Tuner:
    """The scalar statistics, in Python floats because the cubic's root is lost in fp32. Its fields are stored."""

    steps: int = 0
    rate: float = _INITIAL_LR
    momentum: float = 0.0
    highest_curvature: float = 0.0
    recent: list[float] = field(default_factory=list)  # squared norms
    averages: dict[str, float] = field(default_factory=dict)

    @property
    def usual_norm(self) -> float:
        return math.sqrt(self.highest_curvature) if self.steps else math.inf

    def observe(self, norm: float, mean_norm: float, beta: float, window: int) -> None:
        self.steps += 1
        bias_correction = 1 - beta**self.steps
        self.averages = dict(self.averages)  # a state_dict may hold the old one

        def average(name: str, value: float) -> float:
            self.averages[name] = beta * self.averages.get(name, 0.0) + (1 - beta) * value
            return self.averages[name] / bias_correction

        self.recent = [*self.recent, norm**2][-window:]
        self.highest_curvature = math.exp(average("highest", math.log(_EPS + max(self.recent))))
        lowest = math.exp(average("lowest", math.log(_EPS + min(self.recent)))) + _EPS
        mean_square = average("square", norm**2)
        variance = max(mean_square - (mean_norm / bias_correction) ** 2, _EPS)
        distance = average("distance", average("norm", norm) / (mean_square + _EPS))
        if self.steps == 1:
            return
        root = cubic_root(((distance + _EPS) * lowest) ** 2 / (2 * (variance + _EPS)))
        spread = math.sqrt(max((self.highest_curvature + _EPS) / lowest, 1 + _EPS))
        self.momentum = max(root, (spread - 1) / (spread + 1)) ** 2
        self.rate = (1 - math.sqrt(self.momentum)) ** 2 / lowest * min(1, self.steps / (10 * window))


def cubic_root(p: float) -> float:
    """Return the only real x with p * x = (1 - x) ** 3, in a form that avoids cancellation."""
    return max(1 - 2 * math.sqrt(p / 3) * math.sinh(math.asinh(1.5 * math.sqrt(3 / p)) / 3), 0.0)
