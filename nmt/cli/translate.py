"""nmt-translate"""

from nmt.cli.command import Command
from nmt.cli.runner.sweep import Job
from nmt.decode.config import TranslateConfig


def _run(job: Job) -> None:
    from nmt.decode.translate_file import translate_file  # late, so that --help does not wait for torch
    from nmt.documents.command import has_documents, translate_documents

    (translate_documents if has_documents(job.config) else translate_file)(job.config)


main = Command(
    name="nmt-translate",
    summary="Translate or correct lines of text, documents or folders, with a trained or pretrained model.",
    example="nmt-translate model=runs/ende input=test.en output=hyp.de beam=4",
    schema=TranslateConfig,
    run=_run,
    outputs=("output", "stats"),
).main

if __name__ == "__main__":  # for torchrun -m nmt.cli.translate
    main()
