"""What the commands share: flags, help, and how a run ends."""

import argparse
import atexit
import gc
import os
import signal
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from nmt.cli.schema import Key, Schema
from nmt.cli.sweep import Job, keep_apart
from nmt.errors import UserError
from nmt.log import reopen_closed

if TYPE_CHECKING:
    from nmt.cli.compose import Plan

FLAGS = """Flags:
  -h, --help                  Show this help.
  --cfg job                   Print the config and stop.
  -m, --multirun              Run each combination of values such as seed=1,2,3.
  --config-name NAME          Read keys from NAME.yaml,
  --config-dir DIR            which is in this folder (default: the current one)."""


@dataclass(frozen=True, kw_only=True)
class Command(Schema):
    name: str
    summary: str
    example: str
    run: Callable[[Job], None]
    outputs: tuple[str, ...] = ()  # the keys of what it writes, which no two jobs may share
    set_apart: Callable[[Job], None] | None = None  # moves outputs that would be shared; without it, they are refused
    summarise: Callable[[list[Job]], None] | None = None  # the jobs of a sweep that have finished

    def main(self) -> None:
        reopen_closed("stdin", "stdout", "stderr")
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
        from nmt.cli.launcher import launch  # late, so that --help does not wait for Hydra
        from nmt.train.run.config_yaml import to_yaml

        plan = self.plan(arguments)
        if flags.cfg:
            sys.stdout.buffer.write("---\n".join(to_yaml(job.config) for job in plan.jobs).encode())  # in any locale
        else:
            launch(plan, self.run, self.summarise)

    def plan(self, arguments: list[str]) -> "Plan":
        from nmt.cli.compose import plan_jobs
        from nmt.cli.config_loader import make_loader

        flags = _parse_flags(arguments)
        loader = make_loader(self, self.name, flags.config_dir, flags.config_name)
        plan = plan_jobs(self, loader, flags.config_name, flags.overrides, flags.multirun)
        keep_apart(plan.jobs, self.outputs, self.set_apart)
        return plan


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
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    return parser.parse_intermixed_args(arguments)
