"""nmt-shortlist"""

from nmt.cli.command import Command
from nmt.cli.runner.sweep import Job
from nmt.decode.shortlist.config import ShortlistConfig


def _run(job: Job) -> None:
    from nmt.decode.shortlist.learn_file import learn_file  # late, so that --help does not wait for torch

    learn_file(job.config)


main = Command(
    name="nmt-shortlist",
    summary="Learn which tokens a model needs for each source, so that it translates faster with shortlist=.",
    example="nmt-shortlist model=runs/ende input=train.en",
    schema=ShortlistConfig,
    run=_run,
    outputs=("output",),
).main
