"""nmt-embed"""

from pathlib import Path

from nmt.cli.command import Command
from nmt.cli.runner.sweep import Job
from nmt.embed.config import EmbedJob


def _run(job: Job) -> None:
    from nmt.embed.job import run_job  # late, so that --help does not wait for numpy

    for line in run_job(job.config):
        print(line)


def _use_subfolder(job: Job) -> None:
    output = Path(job.config.output)
    job.config.output = str(output.parent / job.name / output.name)


main = Command(
    name="nmt-embed",
    summary="Train, query or evaluate word vectors. The same command again resumes an unfinished run.",
    example="nmt-embed input=news.en output=vectors.txt method=skipgram dim=256\n"
    '  nmt-embed vectors=vectors.txt "neighbours=[dog,London]"',
    schema=EmbedJob,
    run=_run,
    outputs=("output",),
    relocate=_use_subfolder,
).main

if __name__ == "__main__":  # for torchrun -m nmt.cli.embed
    main()
