"""Users' YAML files. Unlike Hydra's reader, this one keeps text as it is written, and takes dotted keys."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from nmt.cli.keys import Schema
from nmt.errors import UserError
from nmt.options import holds_text

BASE = "_base"  # the config that holds a command's defaults
# YAML would also make a number or a truth value of no, 010, 1:30 and 2024.10.
_NO_TEXT = re.compile(r"true|false|-?(0|[1-9]\d*)(\.0|\.\d*[1-9])?|-?[\d.]+e[-+]?\d+", re.IGNORECASE)


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra accepts a second class for file:// only under the name of its own."""

    schema: ClassVar[Schema]
    primary: ClassVar[Path | None]  # the file of --config-name

    def is_group(self, config_path: str) -> bool:
        """A folder that happens to be called out must not make out=x a choice among its files."""
        return not self.schema.option(config_path) and super().is_group(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        try:
            text = file.read_text(encoding="utf-8-sig")
            header = self._get_header_dict(text)
            if file == self.primary:
                header["package"] = "_global_"
            package = header["package"] or config_path.rpartition("/")[0].replace("/", ".")
            values = _read(text, self.schema, () if package in ("", "_global_") else tuple(package.split(".")))
            if file == self.primary:
                defaults = values.get("defaults") or []
                values["defaults"] = [f"/{BASE}@_global_", *defaults, *["_self_"] * ("_self_" not in defaults)]
            return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise UserError(f"line {line} of {file} is not UTF-8; save the file in that encoding") from None
        except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
            cause = " ".join(str(error).split()).replace('in "<unicode string>", ', "at ")
            raise UserError(f"cannot read {file}: {cause}") from None


def _read(text: str, schema: Schema, package: tuple[str, ...]) -> dict[str, Any]:
    loader = get_yaml_loader()(text)
    if (root := loader.get_single_node()) is None:
        return {}
    if not isinstance(loader.construct_document(root), dict):  # which also finds repeated keys, and applies <<
        raise ValueError("it must hold lines of KEY: VALUE, with a space after the colon")
    free_below = dict.fromkeys(schema.groups, 1) | {"hydra": 2}  # deeper down, only YAML can tell a value's type

    def leaves(node: yaml.Node, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        key = ".".join(parts := (*package, *path))
        is_free = bool(path) and len(parts) > free_below.get(parts[0], len(parts))
        if isinstance(node, yaml.MappingNode) and node.value and not is_free:
            holds_names = any(option.startswith(f"{key}.NAME.") for option in schema.options)
            for name, child in {str(name.value): child for name, child in node.value}.items():
                yield from leaves(child, (*path, name) if holds_names else (*path, *name.split(".")))
        elif key in schema.groups and not isinstance(node, yaml.MappingNode):
            raise ValueError(f"in a config file, choose the {key} by `defaults: [override /{key}: NAME]`")
        elif path:
            yield path, loader.construct_object(node, deep=True) if is_free else construct(node, key)

    def construct(node: yaml.Node, key: str) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [construct(item, key) for item in node.value]
        if not isinstance(node, yaml.ScalarNode) or node.tag.endswith(":null"):
            return loader.construct_object(node, deep=True)
        is_text = ((spec := schema.option(key)) and holds_text(spec)) or not _NO_TEXT.fullmatch(node.value)
        return node.value if is_text else loader.construct_object(node)

    values: dict[str, Any] = {}
    for path, value in leaves(root, ()):
        section = values
        for name in path[:-1]:
            section = section.setdefault(name, {}) if isinstance(section, dict) else None
        if not isinstance(section, dict) or path[-1] in section:
            raise ValueError(f"{'.'.join(path)} is set twice")
        section[path[-1]] = value
    return values
