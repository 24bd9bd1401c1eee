"""nmt-export"""

from nmt.cli.command import Command
from nmt.formats.export.config import ExportConfig


def _run(config: ExportConfig) -> None:
    from nmt.formats.export.api import export  # late, so that --help does not wait for torch

    export(**vars(config))


main = Command(
    name="nmt-export",
    summary="Write a trained or pretrained model for transformers or CTranslate2.",
    example="nmt-export model=runs/ende format=ctranslate2 out=ende-ct2",
    schema=ExportConfig,
    run=lambda job: _run(job.config),
    outputs=("out",),
).main
