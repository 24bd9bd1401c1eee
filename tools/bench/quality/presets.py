"""Train each preset on Multi30k for a number of epochs, as the tutorial's commands do, and score it.

All other options keep their defaults. Scores are cased sacreBLEU with the 13a tokenizer, from one run.
"""

from argparse import Namespace
from pathlib import Path

from tools.bench.measure import flag, print_table, processor
from tools.bench.quality.multi30k import TEST, VAL, score, train

FLAGS = [flag("--models", ["transformer_small", "universal_small", "lstm"]), flag("--epochs", 4.0)]


def run(args: Namespace, work: Path) -> None:
    def row(model: str) -> list[str]:
        out = work / model
        trained = train([f"model={model}", f"train.max_epochs={args.epochs}"], out)
        scores = score(out, VAL, beam=1), score(out, VAL), score(out, TEST)
        return [model, *(f"{bleu:.1f}" for bleu in scores), f"{trained.minutes:.1f}"]

    print(f"{processor()}; {args.epochs:g} epochs", flush=True)
    print_table(["model", f"{VAL}, greedy", f"{VAL}, beam 4", f"{TEST}, beam 4", "minutes"], map(row, args.models))
