"""nmt-score"""

import json
from dataclasses import asdict

from nmt.cli.command import Command
from nmt.metrics.config import ScoreConfig


def _run(config: ScoreConfig) -> None:
    from nmt.metrics.job import score_files  # late, so that --help does not wait for sacrebleu

    score = score_files(config)
    record = asdict(score)
    record |= record.pop("details")
    print(json.dumps(record) if config.format == "json" else score.summary)


main = Command(
    name="nmt-score",
    summary="Score translations by BLEU or chrF, and corrections by GLEU or MaxMatch.",
    example="nmt-score hyp=hyp.de ref=test.de metric=bleu",
    schema=ScoreConfig,
    run=_run,
).main
