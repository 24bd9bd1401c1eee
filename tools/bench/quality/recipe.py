"""The published Multi30k result: train the recipe, choose the length penalty on val, and score the test set once."""

from pathlib import Path

import nmt
from nmt.io.lines import read_lines
from nmt.metrics.scores import Scorer
from tools.bench.measure import MULTI30K, NMT_TRAIN, events, overrides, print_table, run
from tools.bench.quality.multi30k import TEST, VAL

BEAM = 5  # the paper's
PENALTIES = (0.6, 1.0, 1.4)


def tokenised(split: str, language: str) -> Path:
    return MULTI30K / "tok" / f"{split}.lc.norm.tok.{language}.gz"


def report(out: Path) -> None:
    data = {
        f"data.{role}.{side}": tokenised(split, language)
        for role, split in (("train", "train"), ("valid", VAL))
        for side, language in (("src", "en"), ("tgt", "de"))
    }
    run([NMT_TRAIN, "recipe=multi30k_tiny", *overrides(data), f"out={out}"])
    curve = [
        [f"{event['epoch']:.0f}", f"{event['seconds'] / 60:.1f}", f"{event['valid_loss']:.3f}", f"{event['bleu']:.2f}"]
        for event in events(out, "valid")
    ]
    print_table(["epoch", "minutes", "validation loss", VAL], curve)
    with nmt.Translator.load(out) as translator:

        def bleu(split: str, penalty: float) -> float:
            sources, references = (list(read_lines(str(tokenised(split, language)))) for language in ("en", "de"))
            return Scorer("bleu", "none")(
                translator.translate(sources, beam=BEAM, length_penalty=penalty, raw=True), [references]
            ).score

        score, penalty = max((bleu(VAL, penalty), penalty) for penalty in PENALTIES)
        print_table(["length penalty", VAL, TEST], [[f"{penalty:g}", f"{score:.2f}", f"{bleu(TEST, penalty):.2f}"]])
