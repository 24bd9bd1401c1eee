"""nmt-embed"""

from pathlib import Path

from nmt.cli.command import Command
from nmt.embed.config import EmbedJob


def _run(config: EmbedJob) -> None:
    from nmt.embed.job import run_job  # late, so that --help does not wait for numpy

    for line in run_job(config):
        print(line)


def _use_subfolder(config: EmbedJob, job: str) -> None:
    config.output = config.output and str(Path(config.output).parent / job / Path(config.output).name)


main = Command(
    name="nmt-embed",
    summary="Learn word vectors from plain text, or question them. The same command again resumes an unfinished run.",
    example="nmt-embed input=news.en output=vectors.txt method=skipgram dim=256\n"
    '  nmt-embed vectors=vectors.txt "neighbours=[dog,London]"',
    schema=EmbedJob,
    run=_run,
    set_apart=_use_subfolder,
).main

if __name__ == "__main__":  # for torchrun -m nmt.cli.embed
    main()
