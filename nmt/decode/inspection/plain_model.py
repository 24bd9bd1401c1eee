"""`Translator.model`. The engines' copy is prepacked and fused, so users get another, in plain PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from nmt.decode.engine.client import EngineClient
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.loading import build_replica, start_engines
from nmt.formats.stored_model import StoredModel
from nmt.io.lazy_tensors import load_all
from nmt.log import log
from nmt.models.custom.uncached import for_search

_SAMPLES = 251  # of each tensor; a prime, so that they fall in different columns


class PlainModel:
    """Once a user changes or hooks the modules, translation must run those, and not the engines' copy."""

    def __init__(self, stored: Sequence[StoredModel], device: torch.device) -> None:
        self._spec = EnsembleSpec([one.spec for one in stored])
        with torch.inference_mode(False):  # or its parameters could get no gradients
            self.members = [one.spec.build_with(load_all(one.open())).to(device).eval() for one in stored]
        self.modules = nn.ModuleList(self.members).eval()
        self._structure = self._stored_structure = self._read_structure()
        self._weights = self._sample_weights()
        self._is_in_use = False

    def engine_if_changed(self) -> EngineClient | None:
        """Return a new engine, if the last one would miss a change to the modules."""
        structure = self._read_structure()
        if structure == self._structure and (self._is_in_use or self._sample_weights() == self._weights):
            return None
        if not self._is_in_use:
            log.info("translator.model has changed, so translation now runs it as it is, in plain PyTorch.")
        self._structure, self._is_in_use = structure, True
        modes = {module: module.training for module in self.modules.modules()}
        with _without_hooks(self.modules):  # they should not see the probe's tokens
            replica = build_replica([for_search(member) for member in self.members], self._spec, "fp32")
        for module, is_training in modes.items():  # as for Monte Carlo dropout
            module.training = is_training
        return EngineClient(start_engines(replica, alone=True), on_gpu=replica.device.type == "cuda")

    @property
    def differs_only_in_weights(self) -> bool:
        return self._read_structure() == self._stored_structure

    def _read_structure(self) -> list[Any]:
        """Each module's hooks, and its attributes that are numbers, options or functions."""
        return [
            (module, *module._forward_hooks, *module._forward_pre_hooks, *_settings(module))
            for module in self.modules.modules()
        ]

    def _sample_weights(self) -> list[Any]:
        """An edit through `.data` leaves a tensor's version as it was, so a sample of its values counts too."""
        tensors = self.modules.state_dict(keep_vars=True).values()
        samples = (one.detach().flatten()[:: (one.numel() // _SAMPLES) | 1].float().nansum().item() for one in tensors)
        return [(one.data_ptr(), one._version, sample) for one, sample in zip(tensors, samples, strict=True)]


def _settings(module: nn.Module) -> list[tuple[str, Any]]:
    values = vars(module).items()
    return [(k, v) for k, v in values if isinstance(v, int | float | str) or callable(v)]


@contextmanager
def _without_hooks(model: nn.Module) -> Iterator[None]:
    hooks = [
        (one, dict(one)) for module in model.modules() for one in (module._forward_hooks, module._forward_pre_hooks)
    ]
    try:
        for registered, _ in hooks:
            registered.clear()
        yield
    finally:
        for registered, saved in hooks:
            registered.update(saved)
