"""What all commands share: flags, --help, error reporting and exit statuses."""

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

from nmt.cli.runner.schema import Option, Schema
from nmt.cli.runner.sweep import Job, separate_outputs
from nmt.errors import UserError
from nmt.log import reopen_closed
from nmt.version import __version__

if TYPE_CHECKING:
    from nmt.cli.runner.compose import JobPlan

FLAGS = """Flags:
  -h, --help                  Show this help.
  --version                   Show nmt's version.
  --cfg job                   Print the config and stop.
  -m, --multirun              Run each combination of values such as seed=1,2,3.
  --config-name NAME          Read options from NAME.yaml,
  --config-dir DIR            which is in this folder (default: the current one)."""


@dataclass(frozen=True, kw_only=True)
class Command(Schema):
    name: str
    summary: str
    example: str
    run: Callable[[Job], None]
    outputs: tuple[str, ...] = ()  # the options that name outputs, which no two jobs may share
    relocate: Callable[[Job], None] | None = None  # moves a job's colliding output; if None, a collision is an error
    summarize: Callable[[list[Job]], None] | None = None  # called with a sweep's completed jobs

    def main(self) -> None:
        reopen_closed("stdin", "stdout", "stderr")
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # unwinds, and so cleans up
        atexit.register(gc.freeze)  # the last collection would spend over half a second on torch's modules
        try:
            self._execute(sys.argv[1:])
            sys.stdout.flush()
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:  # the reader has quit, as `| head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (UserError, OSError) as error:
            print(f"{self.name}: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
            sys.exit(2)

    def help(self) -> str:
        lines = [f"Usage: {self.name} KEY=VALUE ...\n\n{self.summary}\n\nExample:\n  {self.example}"]
        for choice, options in self.options().items():
            lines += [f"\nWith {choice}:" if choice else "\nOptions, with their defaults:", *map(_help_row, options)]
        return "\n".join([*lines, "", FLAGS])

    def _execute(self, arguments: list[str]) -> None:
        flags = _parse_flags(arguments)
        if flags.help or flags.version:
            print(self.help() if flags.help else f"{self.name} {__version__}")
            return
        from nmt.cli.runner.launcher import launch  # late, so that --help does not wait for Hydra
        from nmt.train.run.config_yaml import to_yaml

        plan = self.plan(arguments)
        if flags.cfg:
            sys.stdout.buffer.write("---\n".join(to_yaml(job.config) for job in plan.jobs).encode())  # in any locale
        else:
            launch(plan, self.run, self.summarize)

    def plan(self, arguments: list[str]) -> "JobPlan":
        from nmt.cli.runner.compose import plan_jobs
        from nmt.cli.runner.config_loader import make_loader

        flags = _parse_flags(arguments)
        loader = make_loader(self, self.name, flags.config_dir, flags.config_name)
        plan = plan_jobs(self, loader, flags.config_name, flags.overrides, flags.multirun)
        separate_outputs(plan.jobs, self.outputs, self.relocate)
        return plan


def _help_row(option: Option) -> str:
    setting = option.name if option.members else f"{option.name}={option.default}"
    choices = f" One of {', '.join(option.choices)}." if option.choices else ""
    return textwrap.fill(option.doc + choices, 110, initial_indent=f"  {setting:<30} ", subsequent_indent=" " * 33)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; options are given as KEY=VALUE, and --help lists them")


def _parse_flags(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; --cfg always resolves here
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    return parser.parse_intermixed_args(arguments)
