"""An external merge sort that sums counts by key. Sorted runs go to disk, and merge with one file open at a time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

_BYTES_PER_ENTRY = 160  # including the copies that counting, sorting and summing make
_FAN_IN = 16
_ENTRY = np.dtype((np.int64, 2))  # a key and its value


class KeyedCounts(NamedTuple):
    """Both are int64, so that the sums are exact in any order, on any number of machines."""

    keys: np.ndarray
    values: np.ndarray


def entries_that_fit(memory_mb: float) -> int:
    return int(memory_mb * 2**20 / _BYTES_PER_ENTRY)


def sum_sorted(keys: np.ndarray, values: np.ndarray) -> KeyedCounts:
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    starts = np.flatnonzero(is_first)
    return KeyedCounts(keys[starts], np.add.reduceat(values, starts))


def external_sort(parts: Iterable[KeyedCounts], scratch: Path, capacity: int) -> Iterator[KeyedCounts]:
    """Yield each key once, in ascending order, with the sum of its values."""
    runs: list[Path] = []
    for number, counts in enumerate(_sorted_runs(parts, capacity // 2), 1):
        runs.append(_write_run(scratch / f"run-{number}", [counts]))
        # Merge in tiers, so that the disk holds few copies of a frequent key, and each is rewritten few times.
        while number % _FAN_IN == 0:
            number //= _FAN_IN
            runs, last = runs[:-_FAN_IN], runs[-_FAN_IN:]
            runs.append(_write_run(Path(f"{last[-1]}+"), _merge(last, capacity)))
    yield from _merge(runs, capacity)


def _sorted_runs(parts: Iterable[KeyedCounts], min_size: int) -> Iterator[KeyedCounts]:
    buffer, size = [], 0
    for part in parts:
        buffer.append(part)
        if (size := size + len(part.keys)) >= min_size:
            yield _combine(buffer)
            buffer, size = [], 0
    if size:
        yield _combine(buffer)


def _combine(parts: Sequence[KeyedCounts]) -> KeyedCounts:
    keys = np.concatenate([part.keys for part in parts])
    order = keys.argsort(kind="stable")  # fast on parts that are already sorted
    return sum_sorted(keys[order], np.concatenate([part.values for part in parts])[order])


def _write_run(path: Path, parts: Iterable[KeyedCounts]) -> Path:
    with path.open("wb") as file:
        for part in parts:
            file.write(np.column_stack(part).data)
    return path


def _merge(runs: Sequence[Path], capacity: int) -> Iterator[KeyedCounts]:
    """Merge the runs, and delete them."""
    offsets, read_size = dict.fromkeys(runs, 0), capacity // (2 * len(runs) or 1) + 1
    while offsets:
        heads = {run: np.fromfile(run, _ENTRY, read_size, offset=_ENTRY.itemsize * offsets[run]) for run in offsets}
        # Every key up to this bound has been read from all runs.
        bound = min((head[-1, 0] for head in heads.values() if len(head) == read_size), default=np.iinfo(np.int64).max)
        parts = []
        for run, head in heads.items():
            taken = int(head[:, 0].searchsorted(bound, "right"))
            parts.append(KeyedCounts(*head[:taken].T))
            offsets[run] += taken
            if taken == len(head) < read_size:
                del offsets[run]
                run.unlink()
        if len((counts := _combine(parts)).keys):
            yield counts
