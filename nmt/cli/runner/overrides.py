"""Convert KEY=VALUE arguments to Hydra overrides, quoting paths and text as its grammar requires."""

import os
import re
from dataclasses import Field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from nmt.cli.runner.schema import Schema
from nmt.errors import UserError
from nmt.options import takes_list, takes_text
from nmt.train.run.config_yaml import escape

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# An item of a comma-separated list. A comma in quotes or brackets, or after a backslash, is no separator.
_ITEM = re.compile(rf"\s*(?:{_QUOTED})\s*(?=,|$)|(?:\[[^]]*]|\{{[^}}]*}}|\\,|[^,])+", re.DOTALL)
# Hydra reads these as they are written, so they need no quotes: a plain name, or an integer.
_PLAIN = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_/][\w./-]*|0|[1-9]\d{,15}", re.ASCII | re.IGNORECASE)


def to_override(argument: str, schema: Schema, multirun: bool) -> str:
    prefixed, equals, value = argument.partition("=")
    key, is_deleted = prefixed.lstrip("+~"), prefixed.startswith("~")
    spec, is_in_group = schema.find_field(key), key.partition(".")[0] in schema.groups
    if is_deleted and not equals:
        return f"{key}=null" if _is_unset_by_default(key, schema) else argument  # Hydra cannot delete a None
    if not equals:
        raise UserError(f"{argument!r} is not KEY=VALUE; quote a value that has spaces, and see --help for the options")
    if spec:
        value = _option_value(value, spec, multirun)
    elif key == "recipe":
        value = value.lower()
    elif key not in schema.groups and not _parses(f"key={value}"):  # its type is unknown
        value = _quoted(escape(value) if is_in_group else value)
    needs_no_plus = (spec or is_in_group) and not is_deleted
    if not _parses(override := f"{key if needs_no_plus else prefixed}={value}"):
        raise UserError(f"cannot read {argument}; --help lists the options, and says what each takes")
    return override


def _is_unset_by_default(key: str, schema: Schema) -> bool:
    specs = [one.spec for options in schema.options().values() for one in options if one.name == key]
    return any(spec and spec.default is None for spec in [schema.find_field(key), *specs])


def _option_value(value: str, spec: Field[Any], multirun: bool) -> str:
    is_path = "is_path" in spec.metadata
    if spec.metadata["choices"]:
        is_list = takes_list(spec) and "," in value and not multirun  # metric=bleu,chrf
        return f"[{value.strip('[]')}]" if is_list else value
    if not (takes_text(spec) or takes_list(spec)) or (value == "null" and spec.default is None):
        return value
    if is_path and os.path.lexists(value):
        return _quoted(escape(value))
    if is_path and multirun and re.fullmatch(r"(choice|range|sort|shuffle)\(.*\)", value):
        return value
    items = _items(value)
    if multirun and len(items) > 1 and (is_path or all(re.fullmatch(_QUOTED, item) for item in items)):
        return ",".join(_option_value(item, spec, multirun=False) for item in items)
    if takes_list(spec) and value.startswith("[") and value.endswith("]"):
        return f"[{','.join(_item(item, is_path) for item in _items(value[1:-1]))}]"
    if takes_list(spec) and takes_text(spec) and not (is_path or multirun) and len(items) > 1:  # suppress_words=a,b
        return f"[{','.join(_item(item, is_path) for item in items)}]"
    return _item(value, is_path)


def _items(value: str) -> list[str]:
    return [item.strip() for item in _ITEM.findall(value)]


def _item(text: str, is_path: bool) -> str:
    """A path keeps its interpolations and Hydra's escapes, and other text is literal."""
    if not re.fullmatch(_QUOTED, text, re.DOTALL):
        return _quoted(re.sub(r"\\([,= ])", r"\1", text) if is_path else escape(text))
    text = str(OverridesParser.create().parse_overrides([f"key={text}"])[0].value())
    return _quoted(text if is_path else escape(text), always=True)


def _quoted(text: str, always: bool = False) -> str:
    quote = Quote.double if "'" in text else Quote.single  # an interpolation cannot hold an escaped quote
    return text if _PLAIN.fullmatch(text) and not always else QuotedString(text, quote).with_quotes()


def _parses(override: str) -> bool:
    try:
        return bool(OverridesParser.create().parse_overrides([override]))
    except HydraException:
        return False
