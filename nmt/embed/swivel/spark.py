"""The same counting on Apache Spark. The executors sum the cells, and the driver writes them out in order."""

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
from nmt.embed.swivel.cooccurrences import Grid, count_windows
from nmt.embed.swivel.external_sort import Sums, capacity, tally
from nmt.embed.swivel.shards import Counts
from nmt.embed.vocabulary import LINE_END, UNKNOWN, Splitter, Words, empty_corpus
from nmt.errors import UserError
from nmt.io.lines import MAX_LINE_BYTES, looks_like_utf16, trim_line
from nmt.log import log

_CELLS_IN_A_RANGE = 8_000_000  # at most, as far as the next limit allows. The driver holds one range at a time.
_MOST_RANGES = 20_000


@contextmanager
def count_on_spark(config: EmbedConfig, splitter: Splitter) -> Iterator[Counts]:
    with _session(config.swivel.spark_master) as session:
        context, entries = session.sparkContext, capacity(config.memory_mb)
        lines = context.union([_lines(session, path, config.encoding) for path in config.input or ()])
        counted = lines.mapPartitions(partial(_count_words, splitter, entries // 2)).reduceByKey(int.__add__).cache()
        if not counted.count():
            raise empty_corpus(config.input or ())
        frequent = counted.filter(partial(_is_frequent, config.min_count)).toLocalIterator()
        words = Words.choose(frequent, config.min_count, config.max_words)
        grid, window = Grid.for_words(len(words), config.swivel.shard_size), config.window or 1
        most_cells = min(int(words.counts.sum()) * (2 * window + 1), grid.key_count)
        ranges = min(max(most_cells // _CELLS_IN_A_RANGE + 1, context.defaultParallelism), _MOST_RANGES)
        bounds = np.arange(ranges + 1) * (grid.key_count // ranges + 1)
        count = partial(_count_cells, splitter, context.broadcast(words), grid, window, entries, bounds)
        cells = lines.mapPartitions(count).partitionBy(ranges, int).values().mapPartitions(partial(_sum_range, entries))
        yield Counts(words, grid, _in_order(cells))


@contextmanager
def _session(master: str) -> Iterator[Any]:
    """A session that the program already has is used as it is, and left running."""
    try:
        from py4j.protocol import Py4JError
        from pyspark.errors import PySparkException
        from pyspark.sql import SparkSession
    except ImportError:
        raise UserError("swivel.spark needs pyspark, which is not installed; run: pip install 'nmt[spark]'") from None
    builder = SparkSession.builder.master(master).appName("nmt-embed").config("spark.log.level", "OFF")
    builder.config("spark.ui.showConsoleProgress", sys.stderr.isatty())
    if master.startswith("local"):  # else it listens on the machine's public address, and runs any python3
        builder.config("spark.driver.host", "127.0.0.1").config("spark.ui.enabled", "false")
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    given, session = SparkSession.getActiveSession(), None
    try:
        yield (session := given or builder.getOrCreate())
    except (Py4JError, PySparkException) as error:
        raise _explain(error, session is not None) from None
    finally:
        if session and not given:
            session.stop()


def _explain(error: Exception, has_started: bool) -> UserError:
    """Spark's errors hold whole tracebacks, of Java and of Python."""
    if own := re.search(r"UserError: (.+)", text := str(error)):
        return UserError(own[1])
    cause = (re.findall(r"^\w+Error: .+", text, re.MULTILINE) or [" ".join(text.splitlines()[:2])])[-1][:300]
    cure = (
        "executors need nmt and the input" if has_started else "check swivel.spark_master, and that Java is installed"
    )
    return UserError(f"Spark failed: {cause.rstrip('.')}; {cure}")


def _lines(session: Any, path: str, encoding: str) -> Any:
    # A name is a pattern to Spark, unless it is that of a file here.
    is_here = Path(path).exists()
    pattern = "file:" + re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", str(Path(path).absolute())) if is_here else path
    table = session.read.text(pattern, lineSep="\n", recursiveFileLookup=True)
    if not (files := table.inputFiles()):
        raise UserError(f"Spark finds no text in {path}; it passes over empty files, and names that start with _ or .")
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


def _count_words(splitter: Splitter, most_held: int, lines: Iterable[str]) -> Iterator[tuple[str, int]]:
    counts = Counter[str]()
    for words in splitter.batches(lines):
        counts.update(words)
        del counts[LINE_END]
        if len(counts) > most_held:
            yield from counts.items()
            counts.clear()
    yield from counts.items()


def _is_frequent(min_count: int, entry: tuple[str, int]) -> bool:
    return entry[1] >= min_count


def _count_cells(
    splitter: Splitter, words: Any, grid: Grid, window: int, entries: int, bounds: np.ndarray, lines: Iterable[str]
) -> Iterator[tuple[int, Sums]]:
    """Parts of sums, each with the number of the range of keys that it lies in."""
    text = (ids[ids != UNKNOWN] for ids in map(words.value.ids, splitter.batches(lines)))
    for keys, values in count_windows(text, grid, window, entries):
        for number, (start, end) in enumerate(pairwise(keys.searchsorted(bounds))):
            if start < end:
                yield number, Sums(keys[start:end], values[start:end])


def _sum_range(entries: int, parts: Iterable[Sums]) -> Iterator[Sums]:
    with TemporaryDirectory(dir=os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None) as scratch:
        yield from tally(parts, Path(scratch), entries)


def _in_order(cells: Any) -> Iterator[Sums]:
    from pyspark import StorageLevel

    cells.persist(StorageLevel.DISK_ONLY).count()  # else the ranges would be summed one after another
    yield from cells.toLocalIterator()
    cells.unpersist()
