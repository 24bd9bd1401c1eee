"""nmt-score"""

import os
import sys

from nmt.cli.command import Command
from nmt.metrics.config import ScoreConfig


def _run(config: ScoreConfig) -> None:
    from nmt.metrics import job, report  # late, so that --help does not wait for sacrebleu

    if isinstance(config.hyp, str):
        print(report.format_score(job.score_files(config), config.format))
    else:
        text = report.format_comparison(job.compare_files(config), config.hyp, config.format)
        sys.stdout.buffer.write(os.fsencode(f"{text}\n"))  # the files' names as typed, in any locale


main = Command(
    name="nmt-score",
    summary="Score translations by BLEU or chrF, and corrections by GLEU or MaxMatch. Compare systems.",
    example="nmt-score hyp=hyp.de ref=test.de metric=bleu",
    schema=ScoreConfig,
    run=_run,
).main
