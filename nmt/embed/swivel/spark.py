"""Counting co-occurrences on Apache Spark. The executors sum the cells, and the driver writes them in order."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from nmt.embed.config import EmbedConfig
from nmt.embed.swivel.cooccurrences import ShardGrid, count_cooccurrences
from nmt.embed.swivel.external_sort import KeyedCounts, entries_that_fit, external_sort
from nmt.embed.swivel.shards import Cooccurrences
from nmt.embed.vocabulary import EOL, UNK_ID, WordSplitter, WordVocab, empty_corpus_error
from nmt.errors import UserError
from nmt.io.lines import MAX_LINE_BYTES, looks_like_utf16, trim_line
from nmt.log import log

_CELLS_PER_RANGE = 8_000_000  # a maximum, unless _MAX_RANGES is reached; the driver holds one range at a time
_MAX_RANGES = 20_000


@contextmanager
def count_on_spark(config: EmbedConfig, splitter: WordSplitter) -> Iterator[Cooccurrences]:
    with _session(config.swivel.spark_master) as session:
        context, entries, min_count = session.sparkContext, entries_that_fit(config.memory_mb), config.min_count
        lines = context.union([_lines(session, path, config.encoding) for path in config.input or ()])
        counted = lines.mapPartitions(partial(_count_words, splitter, entries // 2)).reduceByKey(int.__add__).cache()
        if not counted.count():
            raise empty_corpus_error(config.input or ())
        frequent = counted.filter(lambda entry: entry[1] >= min_count).toLocalIterator()
        words = WordVocab.from_counts(frequent, config.min_count, config.max_words)
        grid, window = ShardGrid.for_words(len(words), config.swivel.shard_size), config.window or 1
        max_cells = min(int(words.counts.sum()) * (2 * window + 1), grid.key_count)
        ranges = min(max(max_cells // _CELLS_PER_RANGE + 1, context.defaultParallelism), _MAX_RANGES)
        bounds = np.arange(ranges + 1) * (grid.key_count // ranges + 1)
        count = partial(_count_cells, splitter, context.broadcast(words), grid, window, entries, bounds)
        cells = lines.mapPartitions(count).partitionBy(ranges, int).values().mapPartitions(partial(_sum_range, entries))
        yield Cooccurrences(words, grid, _in_order(cells))


@contextmanager
def _session(master: str) -> Iterator[Any]:
    """Use the program's active session, and leave it running, or else start one."""
    try:
        from py4j.protocol import Py4JError
        from pyspark.errors import PySparkException
        from pyspark.sql import SparkSession
    except ImportError:
        raise UserError("swivel.spark needs pyspark, which is not installed; run: pip install 'nmt[spark]'") from None
    builder = SparkSession.builder.master(master).appName("nmt-embed").config("spark.log.level", "OFF")
    builder.config("spark.ui.showConsoleProgress", sys.stderr.isatty())
    if master.startswith("local"):  # otherwise Spark listens on the public address, and runs any python3
        builder.config("spark.driver.host", "127.0.0.1").config("spark.ui.enabled", "false")
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    active, session = SparkSession.getActiveSession(), None
    try:
        yield (session := active or builder.getOrCreate())
    except (Py4JError, PySparkException) as error:
        raise _explain(error, session is not None) from None
    finally:
        if session and not active:
            session.stop()


def _explain(error: Exception, started: bool) -> UserError:
    """Reduce Spark's Java and Python tracebacks to one line."""
    if match := re.search(r"UserError: (.+)", text := str(error)):
        return UserError(match[1])
    cause = (re.findall(r"^\w+Error: .+", text, re.MULTILINE) or [" ".join(text.splitlines()[:2])])[-1][:300]
    hint = "executors need nmt and the input" if started else "check swivel.spark_master, and that Java is installed"
    return UserError(f"Spark failed: {cause.rstrip('.')}; {hint}")


def _lines(session: Any, path: str, encoding: str) -> Any:
    # Spark treats a path as a glob, so the name of a local file is escaped.
    is_local = Path(path).exists()
    pattern = "file:" + re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", str(Path(path).absolute())) if is_local else path
    table = session.read.text(pattern, lineSep="\n", recursiveFileLookup=True)
    if not (files := table.inputFiles()):
        raise UserError(f"Spark finds no text in {path}; it skips empty files, and names that start with _ or .")
    log.info(f"Spark reads {len(files)} file(s) for {path}.")
    rows = table.select(table.value.cast("binary"))
    if any(looks_like_utf16(row[0].decode("latin-1"), number) for number, row in enumerate(rows.head(2), 1)):
        raise UserError(f"{path} looks like UTF-16; give Spark UTF-8, plain or in .gz or .bz2")
    return rows.rdd.map(partial(_decode, path, encoding))


def _decode(path: str, encoding: str, row: tuple[bytes]) -> str:
    if len(row[0]) > MAX_LINE_BYTES:
        raise UserError(f"{path} has a line of over 1 MB; put each sentence on a line of its own")
    try:
        return trim_line(row[0].decode(encoding))
    except (UnicodeError, LookupError):
        raise UserError(f"{path} is not {encoding} text; give Spark UTF-8, plain or in .gz or .bz2") from None


def _count_words(splitter: WordSplitter, max_words: int, lines: Iterable[str]) -> Iterator[tuple[str, int]]:
    counts = Counter[str]()
    for words in splitter.batches(lines):
        counts.update(words)
        del counts[EOL]
        if len(counts) > max_words:
            yield from counts.items()
            counts.clear()
    yield from counts.items()


def _count_cells(
    splitter: WordSplitter,
    words: Any,
    grid: ShardGrid,
    window: int,
    entries: int,
    bounds: np.ndarray,
    lines: Iterable[str],
) -> Iterator[tuple[int, KeyedCounts]]:
    """Yield partial sums, each with the index of its key range."""
    text = (ids[ids != UNK_ID] for ids in map(words.value.ids, splitter.batches(lines)))
    for keys, values in count_cooccurrences(text, grid, window, entries):
        for number, (start, end) in enumerate(pairwise(keys.searchsorted(bounds))):
            if start < end:
                yield number, KeyedCounts(keys[start:end], values[start:end])


def _sum_range(entries: int, parts: Iterable[KeyedCounts]) -> Iterator[KeyedCounts]:
    with TemporaryDirectory(dir=os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None) as scratch:
        yield from external_sort(parts, Path(scratch), entries)


def _in_order(cells: Any) -> Iterator[KeyedCounts]:
    from pyspark import StorageLevel

    cells.persist(StorageLevel.DISK_ONLY).count()  # otherwise the ranges would be summed sequentially
    yield from cells.toLocalIterator()
    cells.unpersist()
