"""Following what callbacks change in the model and the optimizer, so that no fast path bypasses it."""

from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from nmt.errors import UserError
from nmt.log import log
from nmt.parallel.ranks import Ranks
from nmt.train.updater import Updater

Settings = dict[str, Any]  # requires_grad by parameter name, and the factor on each group's learning rate

_LR = "lr of group {}"
_MODULE_DICTS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")


class ChangeTracker:
    """Call `watch` before a callback's hook, and `changes` after it. Then all ranks `apply` what has changed."""

    def __init__(self, updater: Updater, ranks: Ranks) -> None:
        self._updater, self._ranks = updater, ranks
        self._weights: dict[str, Tensor] = dict(updater.model.named_parameters())
        self._dicts = self._find_dicts()

    def show_learning_rates(self) -> None:
        for group, scale in zip(self._updater.optimizer.param_groups, self._updater.lr_scales, strict=True):
            group["lr"] = self._scheduled_lr * scale  # a number, in place of the tensor that fused groups share

    def watch(self) -> None:
        self._settings, self._values = self._read_settings(), self._read_values()

    def changes(self) -> Settings:
        updater = self._updater
        has_new_parameters = len(updater.optimizer.param_groups) != len(updater.lr_scales)
        if self._has_other_values():
            updater.model.train()  # as the next update will, so calling `eval` is no change
            has_new_parameters |= set(updater.model.parameters()) != set(self._weights.values())
            if self._has_other_values():
                self._dicts = self._find_dicts()
                self._drop_graphs()
        if has_new_parameters:
            raise UserError(
                "a callback cannot add or replace parameters; create them in the model's __init__, with "
                "requires_grad=False until a callback unfreezes them"
            )
        changed = {key: value for key, value in self._read_settings().items() if value != self._settings[key]}
        return {key: value if key in self._weights else value / self._scheduled_lr for key, value in changed.items()}

    def apply(self, settings: Settings) -> None:
        """All ranks must call this with the same settings."""
        updater = self._updater
        updater.lr_scales = [settings.get(_LR.format(index), old) for index, old in enumerate(updater.lr_scales)]
        if names := settings.keys() & self._weights.keys():
            for name in names:
                self._weights[name].requires_grad_(settings[name])
            if not any(weight.requires_grad for weight in self._weights.values()):
                raise UserError("a callback has frozen every parameter; leave some to train, or call state.stop()")
            updater.follow_frozen_weights(self._ranks)
        if settings:
            self._drop_graphs()

    @property
    def _scheduled_lr(self) -> float:
        """That of the last update, or before the first, the peak."""
        return self._updater.lr or self._updater.config.lr or 1.0

    def _read_settings(self) -> Settings:
        groups = enumerate(self._updater.optimizer.param_groups)
        rates = {_LR.format(index): float(group["lr"]) for index, group in groups}
        return {name: weight.requires_grad for name, weight in self._weights.items()} | rates

    def _find_dicts(self) -> list[dict[Any, Any]]:
        """Those that hold the attributes, members and hooks of the model's modules, and the optimizer's hooks."""
        modules, optimizer = list(self._updater.model.modules()), vars(self._updater.optimizer)
        configs = {id(config): config for module in modules if (config := vars(module).get("config"))}
        return [
            *(getattr(owner, "__dict__", {}) for owner in (*modules, *configs.values())),
            *(getattr(module, name) for module in modules for name in _MODULE_DICTS),
            *(optimizer.get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")),
        ]

    def _read_values(self) -> list[Any]:
        """All that a CUDA graph takes as constant."""
        dicts = chain(self._dicts, self._updater.optimizer.param_groups)
        values = list(chain.from_iterable(one.values() for one in dicts))
        return [*values, tuple(weight.data_ptr() for weight in self._weights.values())]

    def _has_other_values(self) -> bool:
        (*before, old_addresses), (*now, addresses) = self._values, self._read_values()
        return addresses != old_addresses or len(now) != len(before) or not all(map(is_, before, now))

    def _drop_graphs(self) -> None:
        if (graphed := self._updater.graphed) and graphed.is_usable:
            log.info("A callback has changed the model or the optimizer, so training goes on without CUDA graphs.")
            graphed.reset(is_usable=False)
