"""Training nmt on Multi30k, and scoring translations of it."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nmt.metrics.base import References, build_metric
from tools.bench.measure import MULTI30K, NMT_TRAIN, NMT_TRANSLATE, events, overrides, read_stripped, run_command

VAL, TEST = "val", "test_2016_flickr"
BEAM = 4
CORPORA = {
    f"data.{role}.{side}": MULTI30K / f"{name}.{language}"
    for role, name in (("train", "train"), ("valid", VAL))
    for side, language in (("src", "en"), ("tgt", "de"))
}


class Trained(NamedTuple):
    minutes: float  # as train.max_minutes counts them: without start-up, but with validation
    steps: int
    epochs: float
    tokens_per_second: float
    valid_loss: float  # of the weights that were kept


def train(options: Sequence[str], out: Path, threads: int | None = None) -> Trained:
    run_command([NMT_TRAIN, *overrides(CORPORA), *options, f"out={out}"], threads=threads)
    logs, kept = events(out, "log"), [event for event in events(out, "valid") if event["best"]][-1]
    rate = statistics.median(event["target_tokens_per_second"] for event in logs)
    return Trained(logs[-1]["seconds"] / 60, logs[-1]["step"], logs[-1]["epoch"], rate, kept["valid_loss"])


def bleu(translations: Sequence[str], split: str) -> float:
    """Cased sacreBLEU, with the 13a tokenizer."""
    references = References([read_stripped(MULTI30K / f"{split}.de")])
    return build_metric("bleu", references).corpus_score(translations).score


def score(model: Path, split: str, beam: int = BEAM, threads: int | None = None) -> float:
    output = model / f"{split}.beam{beam}.de"
    options = {"model": model, "input": MULTI30K / f"{split}.en", "output": output, "beam": beam}
    run_command([NMT_TRANSLATE, *overrides(options)], threads=threads)
    return bleu(read_stripped(output), split)
