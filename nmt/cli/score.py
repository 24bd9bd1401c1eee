"""nmt-score"""

import os
import sys

from nmt.cli.command import Command
from nmt.log import log
from nmt.metrics.config import ScoreConfig


def _run(config: ScoreConfig) -> None:
    from nmt.metrics import report, score_files  # late, so that --help does not wait for sacrebleu

    if config.sentence_level:
        results = score_files.score_sentences(config)
        for one in results:
            log.info(f"{one.metric}|{one.signature}")
        text = report.format_sentences(results, config.format)
    elif isinstance(config.hyp, str):
        text = report.format_scores(score_files.score_files(config), config.format)
    else:
        text = report.format_comparisons(score_files.compare_files(config), config.hyp, config.format)
    sys.stdout.buffer.write(os.fsencode(f"{text}\n"))  # the files' names as typed, in any locale


main = Command(
    name="nmt-score",
    summary="Score translations by BLEU, chrF or TER, and corrections by GLEU or MaxMatch. Compare systems.",
    example="nmt-score hyp=hyp.de ref=test.de metric=bleu",
    schema=ScoreConfig,
    run=lambda job: _run(job.config),
).main
