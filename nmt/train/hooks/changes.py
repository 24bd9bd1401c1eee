"""Following what callbacks change in the model and the optimizer, so that no fast path bypasses it."""

from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from nmt.errors import UserError
from nmt.log import log
from nmt.parallel.ranks import Ranks
from nmt.train.hooks.callback import as_number
from nmt.train.updater import Updater

Settings = dict[str, Any]  # requires_grad by parameter name, and each group's options, with lr as a factor

_GROUP_KEY = "{} of group {}"
_GROUP_OPTIONS = ("lr", "weight_decay", "betas", "eps", "momentum")
_MODULE_DICTS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")


class ChangeTracker:
    """Call `watch` before a callback's hook, and `changes` after it. Then all ranks `apply` what has changed."""

    def __init__(self, updater: Updater, ranks: Ranks) -> None:
        self._updater, self._ranks = updater, ranks
        self._weights: dict[str, Tensor] = dict(updater.model.named_parameters())
        self._dicts, self._shapes = self._find_dicts(), self._read_shapes()

    def show_learning_rates(self) -> None:
        for group, scale in zip(self._updater.optimizer.param_groups, self._updater.lr_scales, strict=True):
            group["lr"] = self._scheduled_lr * scale  # a number, in place of the tensor that fused groups share

    def watch(self) -> None:
        self._settings, self._values = self._read_settings(), self._read_values()

    def changes(self) -> Settings:
        if self._has_other_values():
            self._updater.model.train()  # as the next update will, so calling `eval` is no change
            if name := self.structural_change():
                raise UserError(
                    f"a callback cannot add, remove or replace parameters or buffers, and one has changed {name}; "
                    "create them in the model's __init__, frozen until they are needed, and prune by zeroing in place"
                )
            if self._has_other_values():
                self._dicts = self._find_dicts()
                self._drop_graphs()
        now, before = self._read_settings(), self._settings
        changed = {key: value for key, value in now.items() if value != before.get(key)}
        return {key: value / self._scheduled_lr if key.startswith("lr ") else value for key, value in changed.items()}

    def structural_change(self) -> str | None:
        """Name something that the optimizer would miss, or that a newly built model could not load."""
        updater = self._updater
        if len(updater.optimizer.param_groups) != len(updater.lr_scales):
            return "optimizer.param_groups"
        names = [name for name, _ in self._shapes.items() ^ self._read_shapes().items()]
        names += [name for name, weight in updater.model.named_parameters() if weight is not self._weights.get(name)]
        return min(names, default=None)

    def weight_norms(self) -> Tensor:
        """They show a change in place. torch's version counters would miss one that is made through `.data`."""
        with torch.no_grad():
            return torch.stack(torch._foreach_norm([one for one in self._weights.values() if one.is_floating_point()]))

    def apply(self, settings: Settings) -> None:
        """All ranks must call this with the same settings."""
        updater = self._updater
        for key, (index, name) in self._group_keys().items():
            if key in settings and name == "lr":
                updater.lr_scales[index] = settings[key]
            elif (value := settings.get(key)) is not None:
                updater.optimizer.param_groups[index][name] = tuple(value) if isinstance(value, list) else value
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

    def _group_keys(self) -> dict[str, tuple[int, str]]:
        groups = enumerate(self._updater.optimizer.param_groups)
        places = [(index, name) for index, group in groups for name in _GROUP_OPTIONS if name in group]
        return {_GROUP_KEY.format(name, index): (index, name) for index, name in places}

    def _read_settings(self) -> Settings:
        settings: Settings = {name: weight.requires_grad for name, weight in self._weights.items()}
        for key, (index, name) in self._group_keys().items():
            value = self._updater.optimizer.param_groups[index][name]
            settings[key] = list(map(as_number, value)) if isinstance(value, tuple | list) else as_number(value)
        return settings

    def _read_shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self._updater.model.state_dict().items()}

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
