"""Writing a config as YAML that the commands can read back, without Hydra."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from typing import Any

import yaml

from nmt.data.config import CorpusConfig
from nmt.models.base_config import ModelConfig
from nmt.models.custom.config import CustomConfig
from nmt.models.custom.importing import describe
from nmt.train.config import TrainConfig
from nmt.train.optim.config import CustomOptimizerConfig


class _Dumper(yaml.SafeDumper):
    """Also quotes strings such as 1e5, which Hydra reads as a number and PyYAML does not."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        """Outside double quotes, U+0085 would be read back as a space."""
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), "-+.0123456789")


def to_yaml(config: Any) -> str:
    """Return a config file that reproduces `config`, which may be any command's."""
    defaults = []
    if isinstance(config, TrainConfig):
        if not isinstance(config.model, CustomConfig):
            defaults.append({"override /model": f"_{config.model.architecture}"})
        if not isinstance(config.optim, CustomOptimizerConfig):
            defaults.append({"override /optim": config.optim.name})
    values = ({"defaults": defaults} if defaults else {}) | to_plain(config)
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def escape(text: str) -> str:
    """Escape ${...} and ???, which OmegaConf would read as an interpolation and a missing value."""
    if text == "???":
        return "??${oc.decode:?}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def to_plain(value: Any) -> Any:
    """Convert to YAML's types. Python callers may pass paths, tuples, devices and NumPy scalars."""
    if isinstance(value, ModelConfig | CustomOptimizerConfig):
        return to_plain(value.options())
    if callable(value):
        return escape(describe(value))
    if is_dataclass(value):
        names = [spec.name for spec in fields(value) if "is_python_only" not in spec.metadata]
        # In place of a list of pairs, whoever uses the config must give a file.
        missing = {"path": "???"} if isinstance(value, CorpusConfig) and value.pairs is not None else {}
        return {name: to_plain(getattr(value, name)) for name in names} | missing
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return to_plain(value.tolist())
    if isinstance(value, bool | None):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return escape(os.fsdecode(value) if isinstance(value, os.PathLike) else str(value))
