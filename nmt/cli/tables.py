"""Only training reads columns. A table in place of plain text gives a result that looks right, and is not."""

import re

from nmt.log import log

_TABLE = re.compile(r"\.(tsv|csv|jsonl)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)


def warn_of_tables(key: str, paths: list[str]) -> None:
    """It goes by the name, because a sentence may hold tabs too, and a pipe can be read only once."""
    for path in paths:
        if _TABLE.search(path):
            log.warning(
                f"{key}={path} is named like a table, but each whole line is taken for one sentence. "
                "If it holds pairs, first put each side in a file of its own, as `cut -f1` and `cut -f2` do for TSV."
            )
