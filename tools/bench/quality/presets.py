"""Measure what training achieves on Multi30k. Scores are cased sacreBLEU, but for the recipe's."""

import argparse
import os
import shlex
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from sentencepiece import SentencePieceProcessor

import tools.bench.quality.recipe as quality_recipe
import tools.bench.quality.variants as quality_variants
from tools.bench.measure import MULTI30K, print_table, processor
from tools.bench.peers.training import read_lines
from tools.bench.quality.equal_time import Eole
from tools.bench.quality.multi30k import TEST, VAL, score, train

_GATED = "model.gated=true model.activation=swish model.feed_forward=704"  # as many weights as without the gate
_DEEP = "model.encoder_layers=6 model.decoder_layers=1"
VARIANTS = {
    "Adam": "optim=adam",
    "Adam, rotary positions": "optim=adam model.positions=rotary",
    "Adam, gated feed-forward": f"optim=adam {_GATED}",
    "Adam, 6+1 layers": f"optim=adam {_DEEP}",
    "Muon": "optim=muon",
    "Muon, gated feed-forward": f"optim=muon {_GATED}",
    "Muon, 6+1 layers": f"optim=muon {_DEEP}",
}
PRESETS = ("transformer_small", "universal_small", "lstm")


def peer(arguments: argparse.Namespace, work: Path) -> None:
    """nmt with its defaults against a tuned eole, after equal minutes of training."""
    if not shutil.which(arguments.eole.absolute()):
        raise SystemExit(f"{arguments.eole} is not a command")
    print(f"{processor()}; {arguments.minutes:g} minutes each", flush=True)
    out = work / "nmt"
    ours = train([f"train.max_minutes={arguments.minutes}", "devices=cpu", f"seed={arguments.seed}"], out)
    pieces = SentencePieceProcessor(model_file=str(out / "tokenizer.model"))
    epoch = sum(len(line) + 1 for line in pieces.encode(read_lines(MULTI30K / "train.de")))  # with EOS
    eole = Eole(arguments.eole, pieces, work, arguments.seed)
    precision, steps = eole.train_for(arguments.minutes, arguments.trial_steps)
    tokens, seconds = map(sum, zip(*steps, strict=True))
    rows = [
        ["nmt", f"{ours.minutes:.2f}", f"{ours.steps:,}", f"{round(ours.epochs * epoch, -3):,.0f}"]
        + [f"{score(out, split):.1f}" for split in (VAL, TEST)],
        [f"eole, {precision}", f"{seconds / 60:.2f}", f"{len(steps):,}", f"{round(tokens, -3):,.0f}"]
        + [f"{eole.score(split):.1f}" for split in (VAL, TEST)],
    ]
    print_table(["system", "minutes", "steps", "target tokens", f"{VAL}, beam 4", f"{TEST}, beam 4"], rows)


def variants(arguments: argparse.Namespace, work: Path) -> None:
    """Sets of nmt-train's keys after equal minutes on one thread each. The test set is never read."""
    chosen = dict(arguments.variants) or {name: shlex.split(keys) for name, keys in VARIANTS.items()}
    if len(chosen) < len(arguments.variants):
        raise SystemExit("two variants have the same name")
    print(f"{processor()}; {arguments.minutes:g} minutes on one thread, {arguments.jobs} at once", flush=True)
    folder = arguments.folder or work
    rows = quality_variants.compare(chosen, arguments.minutes, arguments.seeds, folder, arguments.jobs)
    print_table(quality_variants.HEADER, rows)


def presets(arguments: argparse.Namespace, work: Path) -> None:
    """Each preset after a number of epochs, with all else at its default."""
    print(f"{processor()}; {arguments.epochs:g} epochs", flush=True)

    def row(model: str) -> list[str]:
        out = work / model
        trained = train([f"model={model}", f"train.max_epochs={arguments.epochs}"], out)
        scores = score(out, VAL, beam=1), score(out, VAL), score(out, TEST)
        return [f"`{model}`", *(f"{bleu:.1f}" for bleu in scores), f"{trained.minutes:.1f}"]

    header = ["model", f"{VAL}, greedy", f"{VAL}, beam 4", f"{TEST}, beam 4", "minutes"]
    print_table(header, map(row, arguments.models))


def recipe(arguments: argparse.Namespace, work: Path) -> None:
    """recipe=multi30k_tiny on the lower-cased, tokenised text that papers score."""
    print(processor(), flush=True)
    quality_recipe.report(arguments.folder or work / "run")


def variant(text: str) -> tuple[str, list[str]]:
    name, equals, rest = text.partition("=")
    keys = shlex.split(rest)
    if not (name and equals and all("=" in key for key in keys)):
        raise argparse.ArgumentTypeError(f'{text} is not of the form NAME="key=value ..."')
    return name, keys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands, parsers = parser.add_subparsers(required=True), {}
    for job in (peer, variants, presets, recipe):
        parsers[job] = commands.add_parser(job.__name__, help=job.__doc__, description=job.__doc__)
        parsers[job].set_defaults(job=job)
    add = parsers[peer].add_argument
    add("--eole", type=Path, required=True, help="the eole command, in its own environment")
    add("--minutes", type=float, default=5)
    add("--trial-steps", type=int, default=150, help="of the runs that measure eole's pace")
    add("--seed", type=int, default=1)
    add = parsers[variants].add_argument
    add("variants", type=variant, nargs="*", metavar='NAME="key=value ..."', help="in place of the built-in list")
    add("--minutes", type=float, default=4)
    add("--seeds", type=int, nargs="+", default=[1])
    add("--folder", type=Path, help="keeps the runs, so that finished ones are not repeated")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="runs at once; by default, one for each core")
    add = parsers[presets].add_argument
    add("--models", nargs="+", default=PRESETS)
    add("--epochs", type=float, default=4)
    parsers[recipe].add_argument("--folder", type=Path, help="keeps the run, so that the same command resumes it")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        arguments.job(arguments, Path(scratch))


if __name__ == "__main__":
    main()
