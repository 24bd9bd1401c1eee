"""nmt-translate"""

from nmt.cli.command import Command
from nmt.cli.tables import warn_of_tables
from nmt.decode.config import TranslateConfig
from nmt.errors import UserError


def _run(config: TranslateConfig) -> None:
    from nmt.decode.job import translate_file  # late, so that --help does not wait for torch

    warn_of_tables("input", [config.input])
    translate_file(config)


def _refuse_shared_files(config: TranslateConfig, job: str) -> None:
    if config.input == "-" or config.output != "-" or config.stats:
        raise UserError("the jobs of a --multirun each read input=FILE and write to stdout; leave out output and stats")


main = Command(
    name="nmt-translate",
    summary="Translate or correct text, line by line, with a trained or pretrained model.",
    example="nmt-translate model=runs/ende input=test.en output=hyp.de beam=4",
    schema=TranslateConfig,
    run=_run,
    set_apart=_refuse_shared_files,
).main
