"""Reproduce Transformer-Tiny's result on Multi30k (Wu et al., 2021) with recipe=multi30k_tiny.

As in the paper, it trains on the lower-cased, tokenized text, and scores that text as it is, at beam 5. It chooses the
length penalty on val, and scores the test set once. The recipe keeps the paper's depth, widths and dropout. It differs
by Muon, RoPE, gated feed-forward blocks, 6,000 pieces instead of 10,000 merges, and an EMA of the weights instead of
the average of the last ten epochs.
"""

from argparse import Namespace
from pathlib import Path

import nmt
from nmt.io.lines import read_lines
from nmt.metrics.base import References, build_metric
from tools.bench.measure import MULTI30K, NMT_TRAIN, events, flag, overrides, print_table, processor, run_command
from tools.bench.quality.multi30k import TEST, VAL

BEAM = 5  # the paper's
PENALTIES = (0.6, 1.0, 1.4)
FLAGS = [flag("--folder", help="keeps the run, so that the same command resumes it", type=Path)]


def tokenized(split: str, language: str) -> Path:
    return MULTI30K / "tok" / f"{split}.lc.norm.tok.{language}.gz"


def run(args: Namespace, work: Path) -> None:
    print(processor(), flush=True)
    out = args.folder or work / "run"
    data = {
        f"data.{role}.{side}": tokenized(split, language)
        for role, split in (("train", "train"), ("valid", VAL))
        for side, language in (("src", "en"), ("tgt", "de"))
    }
    run_command([NMT_TRAIN, "recipe=multi30k_tiny", *overrides(data), f"out={out}"])
    curve = [
        [f"{event['epoch']:.0f}", f"{event['seconds'] / 60:.1f}", f"{event['valid_loss']:.3f}", f"{event['bleu']:.2f}"]
        for event in events(out, "valid")
    ]
    print_table(["epoch", "minutes", "validation loss", VAL], curve)
    with nmt.Translator.load(out) as translator:

        def bleu(split: str, penalty: float) -> float:
            sources, references = (list(read_lines(str(tokenized(split, language)))) for language in ("en", "de"))
            outputs = translator.translate(sources, beam=BEAM, length_penalty=penalty, raw=True)
            return build_metric("bleu", References([references]), "none").corpus_score(outputs).score

        score, penalty = max((bleu(VAL, penalty), penalty) for penalty in PENALTIES)
        print_table(["length penalty", VAL, TEST], [[f"{penalty:g}", f"{score:.2f}", f"{bleu(TEST, penalty):.2f}"]])
