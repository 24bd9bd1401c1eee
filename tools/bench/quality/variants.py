"""Compare sets of nmt-train's options on Multi30k, after the same training time on one thread each.

The built-in variants of transformer_small chose nmt's defaults. The gated feed-forward block has an inner size of 704,
and so about as many weights as the plain one. Scores are cased sacreBLEU at beam 4, as means over the seeds.
The test set is never read. Four minutes cover under two epochs, so they say little about long runs.
"""

import hashlib
import json
import os
import re
import shlex
import statistics
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nmt.errors import UserError
from tools.bench.measure import flag, print_table, processor
from tools.bench.quality.multi30k import VAL, score, train

_GATED = "model.gated=true model.activation=swish model.feed_forward=704"
_DEEP = "model.encoder_layers=6 model.decoder_layers=1"
VARIANTS = {
    "Adam": "optim=adam",
    "Adam, RoPE": "optim=adam model.positions=rotary",
    "Adam, gated feed-forward": f"optim=adam {_GATED}",
    "Adam, 6+1 layers": f"optim=adam {_DEEP}",
    "Muon": "optim=muon",
    "Muon, gated feed-forward": f"optim=muon {_GATED}",
    "Muon, 6+1 layers": f"optim=muon {_DEEP}",
}


def parse_variant(text: str) -> tuple[str, list[str]]:
    name, equals, rest = text.partition("=")
    options = shlex.split(rest)
    if not (name and equals and all("=" in option for option in options)):
        raise ArgumentTypeError(f'{text} is not of the form NAME="option=value ..."')
    return name, options


FLAGS = [
    flag("variants", [], "instead of the built-in ones", type=parse_variant, metavar='NAME="option=value ..."'),
    flag("--minutes", 4.0),
    flag("--seeds", [1]),
    flag("--folder", help="keeps the runs, so that finished ones are not repeated", type=Path),
    flag("--jobs", len(os.sched_getaffinity(0)), "runs at once"),
]


def train_and_score(name: str, options: Sequence[str], folder: Path, splits: Sequence[str]) -> list[float] | None:
    """Steps, tokens/s, validation loss and each split's BLEU. They are cached under a hash of the options."""
    digest = hashlib.sha256(json.dumps(options).encode()).hexdigest()[:8]
    out = folder / "-".join([*re.findall(r"\w+", name), digest])
    if not (saved := out / "scores.json").exists():
        try:
            trained, scores = train(options, out, threads=1), [score(out, split, threads=1) for split in splits]
        except SystemExit as failure:  # one run that diverges must not lose the others' results
            print(f"{name}: {failure}", file=sys.stderr, flush=True)
            return None
        saved.write_text(json.dumps([trained.steps, trained.tokens_per_second, trained.valid_loss, *scores]))
        print(f"{out}: {scores[0]:.2f}", file=sys.stderr, flush=True)
    return json.loads(saved.read_text())


def compare(
    variants: Mapping[str, Sequence[str]], seeds: Sequence[int], folder: Path, jobs: int, splits: Sequence[str] = (VAL,)
) -> None:
    """Trains each variant with each seed, `jobs` at a time, and prints the means and each seed's BLEU."""
    seeds = list(dict.fromkeys(seeds))
    with ThreadPoolExecutor(jobs) as pool:
        runs = {
            (name, seed): pool.submit(train_and_score, name, [*options, f"seed={seed}"], folder, splits)
            for seed in seeds
            for name, options in variants.items()
        }

    def with_each_seed(scores: Sequence[float]) -> str:
        each = f" ({', '.join(f'{one:.1f}' for one in scores)})" if len(scores) > 1 else ""
        return f"{statistics.mean(scores):.1f}{each}"

    def row(name: str) -> list[str]:
        results = [result for seed in seeds if (result := runs[name, seed].result())]
        if len(results) < len(seeds):
            return [name, "failed"]
        columns = list(zip(*results, strict=True))
        steps, rate, loss = map(statistics.mean, columns[:3])
        return [name, f"{steps:,.0f}", f"{rate:,.0f}", f"{loss:.3f}", *map(with_each_seed, columns[3:])]

    header = ["variant", "steps", "target tokens/s", "validation loss", *(f"{split} BLEU" for split in splits)]
    print_table(header, map(row, variants))


def run(args: Namespace, work: Path) -> None:
    chosen = dict(args.variants) or {name: shlex.split(options) for name, options in VARIANTS.items()}
    if len(chosen) < len(args.variants):
        raise UserError("two variants have the same name")
    print(f"{processor()}; {args.minutes:g} minutes on one thread, {args.jobs} at once", flush=True)
    budget = [f"train.max_minutes={args.minutes:g}", "devices=cpu"]
    compare({name: options + budget for name, options in chosen.items()}, args.seeds, args.folder or work, args.jobs)
