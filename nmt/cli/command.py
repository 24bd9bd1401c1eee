"""What the commands share: flags, help, and how a run ends."""

import argparse
import os
import signal
import sys
import textwrap
from collections.abc import Callable
from dataclasses import Field, dataclass, field
from typing import Any, NoReturn

from nmt.errors import UserError
from nmt.options import walk_options

RECIPE_KEY = "recipe"
_FLAGS = """Flags:
  -h, --help                  Show this help.
  --cfg job                   Print the config and stop.
  -m, --multirun              Run each combination of values such as seed=1,2,3.
  --config-name NAME          Read keys from NAME.yaml,
  --config-dir DIR            which is in this folder (default: the current one)."""


@dataclass(frozen=True)
class Group:
    """A key whose value picks a whole config, as `model=transformer_base` does."""

    default: str
    doc: str
    schemas: dict[str, type]  # by name; those that only presets build on start with _
    custom: Callable[..., Any] | None = None  # makes the config from free keys, where one of them is _target_


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    example: str
    schema: type
    run: Callable[[Any], None]
    groups: dict[str, Group] = field(default_factory=dict)
    set_apart: Callable[[Any, str], None] | None = None  # keeps the named job of a --multirun off the others' files
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict)  # the keys that each sets, by section

    def main(self) -> None:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # unwinds, and so cleans up
        try:
            self._execute(sys.argv[1:])
            sys.stdout.flush()
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:  # the reader has all that it wants, as with `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (UserError, OSError) as error:
            print(f"{self.name}: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
            sys.exit(2)

    def help(self) -> str:
        defaults = self.schema()
        lines = [f"Usage: {self.name} KEY=VALUE ...\n\n{self.summary}\n\nExample:\n  {self.example}"]
        lines.append("\nKeys, with their defaults:")
        if self.recipes:
            doc = f"Other defaults, which suit a task: {', '.join(self.recipes)}. Add --cfg job to see them."
            lines.append(_help_row(f"{RECIPE_KEY}=", doc))
        lines += [_help_row(f"{key}={group.default}", group.doc) for key, group in self.groups.items()]
        lines += [_describe(*one) for one in walk_options(defaults) if one[0].partition(".")[0] not in self.groups]
        for key, group in self.groups.items():
            for name, schema in group.schemas.items():
                lines.append(f"\nWith {key}={name[1:] + '*' if name.startswith('_') else name}:")
                lines += [_describe(*one) for one in walk_options(schema(), f"{key}.")]
        return "\n".join([*lines, "", _FLAGS])

    def _execute(self, arguments: list[str]) -> None:
        flags = _parse_flags(arguments)
        if flags.help:
            print(self.help())
            return
        from nmt.cli import overrides  # late, so that --help does not wait for Hydra

        jobs = overrides.compose_jobs(self, flags.overrides, flags.multirun, flags.config_dir, flags.config_name)
        for name, config in jobs.items():
            if name and self.set_apart:
                self.set_apart(config, name)
            if name:
                print(f"Job {name}", file=sys.stderr)
            if flags.cfg:
                print(overrides.to_yaml(self, config), end="")
            else:
                self.run(config)


def _describe(key: str, spec: Field[Any], default: Any) -> str:
    if spec.metadata.get("is_named"):
        return _help_row(f"{key}.NAME.*", spec.metadata["doc"])
    choices = f" One of {', '.join(spec.metadata['choices'])}." if spec.metadata["choices"] else ""
    return _help_row(f"{key}={'' if default is None else str(default).lower()}", spec.metadata["doc"] + choices)


def _help_row(setting: str, doc: str) -> str:
    return textwrap.fill(doc, 110, initial_indent=f"  {setting:<30} ", subsequent_indent=" " * 33)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; settings are given as KEY=VALUE, and --help lists them")


def _parse_flags(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; --cfg always resolves here
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn")
    return parser.parse_intermixed_args(arguments)
