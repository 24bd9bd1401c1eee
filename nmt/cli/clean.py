"""nmt-clean"""

from nmt.cleaning.config import CleanConfig
from nmt.cli.command import Command


def _run(config: CleanConfig) -> None:
    from nmt.cleaning.api import clean_corpus  # late, so that --help does not wait for numpy

    clean_corpus(config)


main = Command(
    name="nmt-clean",
    summary="Remove duplicates, copies, wrong languages, junk, and truncated or misaligned pairs from a corpus.",
    example="nmt-clean data.path=crawl.tsv.gz source_lang=en target_lang=de output=clean.tsv rejected=rejected.tsv",
    schema=CleanConfig,
    run=lambda job: _run(job.config),
    outputs=("output", "rejected"),
).main
