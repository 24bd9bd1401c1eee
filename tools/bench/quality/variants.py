"""Training sets of nmt-train's keys side by side, one on each core, and keeping their results."""

import hashlib
import json
import re
import statistics
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tools.bench.quality.multi30k import VAL, score, train

HEADER = ["variant", "steps", "target tokens/s", "validation loss", "val, beam 4"]


class Result(NamedTuple):
    steps: float
    tokens_per_second: float
    valid_loss: float
    bleu: float


def result_of(name: str, keys: Sequence[str], folder: Path) -> Result | None:
    """The keys are part of the run's name, so a variant that has changed is trained again."""
    digest = hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:8]
    out = folder / "-".join([*re.findall(r"\w+", name), digest])
    saved = out / "result.json"
    if not saved.exists():
        try:
            trained = train(keys, out, threads=1)
            result = Result(trained.steps, trained.tokens_per_second, trained.valid_loss, score(out, VAL, threads=1))
        except SystemExit as failure:  # one that diverges must not cost the others their table
            print(f"{name}: {failure}", file=sys.stderr, flush=True)
            return None
        saved.write_text(json.dumps(result._asdict()))
        print(f"{out}: {result.bleu:.2f}", file=sys.stderr, flush=True)
    return Result(**json.loads(saved.read_text()))


def row(name: str, seeds: Sequence[Result | None]) -> list[str]:
    """Means over the seeds, and each seed's BLEU."""
    results = [result for result in seeds if result]
    if len(results) < len(seeds):
        return [name, "failed", "", "", ""]
    steps, rate, loss, bleu = map(statistics.mean, zip(*results, strict=True))
    each = f" ({', '.join(f'{result.bleu:.1f}' for result in results)})" if len(results) > 1 else ""
    return [name, f"{steps:,.0f}", f"{rate:,.0f}", f"{loss:.3f}", f"{bleu:.1f}{each}"]


def compare(
    variants: Mapping[str, Sequence[str]], minutes: float, seeds: Sequence[int], folder: Path, jobs: int
) -> list[list[str]]:
    shared = [f"train.max_minutes={minutes:g}", "devices=cpu"]
    runs = [(name, seed) for seed in dict.fromkeys(seeds) for name in variants]

    def one(name: str, seed: int) -> Result | None:
        return result_of(name, [*variants[name], *shared, f"seed={seed}"], folder)

    with ThreadPoolExecutor(jobs) as pool:
        results = dict(zip(runs, pool.map(lambda run: one(*run), runs), strict=True))
    return [row(name, [result for run, result in results.items() if run[0] == name]) for name in variants]
