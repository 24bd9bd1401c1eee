"""What the commands share: flags, help, and how a run ends."""

import argparse
import atexit
import gc
import os
import signal
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from nmt.cli.keys import Key, keys_of
from nmt.errors import UserError

RECIPE_KEY = "recipe"
FLAGS = """Flags:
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
        atexit.register(gc.freeze)  # the last collection would spend over half a second on torch's modules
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

    def keys(self) -> dict[str, list[Key]]:
        """Every key, by the choice that brings it, such as model=lstm*. Those that are always there come under ""."""
        recipe_doc = f"Other defaults, which suit a task: {', '.join(self.recipes)}. Add --cfg job to see them."
        always = [Key(RECIPE_KEY, "", recipe_doc)] if self.recipes else []
        always += [Key(name, group.default, group.doc) for name, group in self.groups.items()]
        always += [key for key in keys_of(self.schema()) if key.name.partition(".")[0] not in self.groups]
        return {"": always} | {
            f"{name}={choice[1:] + '*' if choice.startswith('_') else choice}": keys_of(schema(), f"{name}.")
            for name, group in self.groups.items()
            for choice, schema in group.schemas.items()
        }

    def help(self) -> str:
        lines = [f"Usage: {self.name} KEY=VALUE ...\n\n{self.summary}\n\nExample:\n  {self.example}"]
        for choice, keys in self.keys().items():
            lines += [f"\nWith {choice}:" if choice else "\nKeys, with their defaults:", *map(_help_row, keys)]
        return "\n".join([*lines, "", FLAGS])

    def _execute(self, arguments: list[str]) -> None:
        flags = _parse_flags(arguments)
        if flags.help:
            print(self.help())
            return
        from nmt.cli import overrides  # late, so that --help does not wait for Hydra
        from nmt.train.config_yaml import to_yaml

        jobs = overrides.compose_jobs(self, flags.overrides, flags.multirun, flags.config_dir, flags.config_name)
        for name, config in jobs.items():
            if name and self.set_apart:
                self.set_apart(config, name)
            if name:
                print(f"Job {name}", file=sys.stderr)
            if flags.cfg:
                print(to_yaml(config), end="")
            else:
                self.run(config)


def _help_row(key: Key) -> str:
    setting = key.name if key.members else f"{key.name}={key.default}"
    choices = f" One of {', '.join(key.choices)}." if key.choices else ""
    return textwrap.fill(key.doc + choices, 110, initial_indent=f"  {setting:<30} ", subsequent_indent=" " * 33)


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
