"""Summing counts by key in bounded memory: sorted runs go to disk, and are merged with one file open at a time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

_BYTES_FOR_AN_ENTRY = 160  # with every copy that making, sorting and summing it takes
_RUNS_MERGED_AT_ONCE = 16


class Sums(NamedTuple):
    """Both in int64. Whole numbers add up alike in any order, on any number of machines."""

    keys: np.ndarray
    values: np.ndarray


def capacity(memory_mb: float) -> int:
    """How many entries may be handled at a time."""
    return int(memory_mb * 2**20 / _BYTES_FOR_AN_ENTRY)


def sum_sorted(keys: np.ndarray, values: np.ndarray) -> Sums:
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    starts = np.flatnonzero(is_first)
    return Sums(keys[starts], np.add.reduceat(values, starts))


def tally(parts: Iterable[Sums], scratch: Path, capacity: int) -> Iterator[Sums]:
    """Each key once, in rising order, with the sum of its values."""
    runs: list[Path] = []
    for number, sums in enumerate(_gather(parts, capacity // 2), 1):
        runs.append(_write_run(scratch / f"run-{number}", [sums]))
        # As digits carry, so that the disk holds few copies of a frequent key, and each is rewritten few times.
        while number % _RUNS_MERGED_AT_ONCE == 0:
            number //= _RUNS_MERGED_AT_ONCE
            runs, last = runs[:-_RUNS_MERGED_AT_ONCE], runs[-_RUNS_MERGED_AT_ONCE:]
            runs.append(_write_run(Path(f"{last[-1]}+"), _merge(last, capacity)))
    yield from _merge(runs, capacity)


def _gather(parts: Iterable[Sums], least: int) -> Iterator[Sums]:
    held, size = [], 0
    for part in parts:
        held.append(part)
        if (size := size + len(part.keys)) >= least:
            yield _combine(held)
            held, size = [], 0
    if size:
        yield _combine(held)


def _combine(parts: Sequence[Sums]) -> Sums:
    keys = np.concatenate([part.keys for part in parts])
    order = keys.argsort(kind="stable")  # which merges sorted stretches, where it finds them
    return sum_sorted(keys[order], np.concatenate([part.values for part in parts])[order])


def _write_run(path: Path, parts: Iterable[Sums]) -> Path:
    with path.open("wb") as file:
        for part in parts:
            file.write(np.column_stack(part).data)
    return path


def _merge(runs: Sequence[Path], capacity: int) -> Iterator[Sums]:
    """Deletes the runs."""
    done, share = dict.fromkeys(runs, 0), capacity // (2 * len(runs) or 1) + 1
    while done:
        heads = {run: np.fromfile(run, np.int64, 2 * share, offset=16 * done[run]).reshape(-1, 2) for run in done}
        # No key up to this one can be left in any run.
        bound = min((head[-1, 0] for head in heads.values() if len(head) == share), default=np.iinfo(np.int64).max)
        parts = []
        for run, head in heads.items():
            taken = int(head[:, 0].searchsorted(bound, "right"))
            parts.append(Sums(*head[:taken].T))
            done[run] += taken
            if taken == len(head) < share:
                del done[run]
                run.unlink()
        if len((sums := _combine(parts)).keys):
            yield sums
