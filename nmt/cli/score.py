"""nmt-score"""

import os
import sys

from nmt.cli.command import Command
from nmt.log import log
from nmt.metrics.config import ScoreConfig


def _run(config: ScoreConfig) -> None:
    from nmt.metrics.report import report, to_json  # late, so that --help does not wait for sacrebleu

    scores = report(config, {})
    if config.sentence_level:
        for metric, signature in scores.signatures.items():
            log.info(f"{metric}|{signature}")
    text = to_json(scores, config.sentence_level) if config.format == "json" else str(scores)
    sys.stdout.buffer.write(os.fsencode(f"{text}\n"))  # the files' names as typed, in any locale


main = Command(
    name="nmt-score",
    summary="Score translations by BLEU, chrF or TER, and corrections by GLEU or MaxMatch. Compare systems or runs.",
    example="nmt-score hyp=hyp.de ref=test.de metric=bleu",
    schema=ScoreConfig,
    run=lambda job: _run(job.config),
).main
