"""Measure what fine-tuning on a few pairs gains in their domain, and what it loses in the model's old one.

It samples the pairs, fine-tunes at the default learning rate and at each of --rates, and scores in fp32 at beam 4 on
the old domain's test set and on up to 1,000 pairs of the new one. The manual's figures are from:

  runs/ende test_2016_flickr.en test_2016_flickr.de tatoeba.train.tsv tatoeba.test.tsv --rates 0.002
"""

import logging
import random
from argparse import Namespace
from pathlib import Path
from typing import Any

from sacrebleu import corpus_bleu

import nmt
from nmt.data.corpus import read_pairs
from tools.bench.measure import flag, print_table, write_lines

_TEST_PAIRS = 1000
FLAGS = [
    flag("model"),
    flag("sources", help="a test set of the old domain"),
    flag("references"),
    flag("train", help="a TSV file of the new domain, from which the pairs are sampled"),
    flag("test", help="another one to score on"),
    flag("--pairs", 600),
    flag("--epochs", 5.0),
    flag("--rates", [], "learning rates to try besides the default", type=float, nargs="*"),
    flag("--seed", 1),
]


def read(**files: Any) -> list[tuple[str, ...]]:
    return [pair for pair in read_pairs(nmt.CorpusConfig(**files), "data.train", "utf-8") if all(pair)]


def scores(model: str | Path, *test_sets: list[tuple[str, ...]]) -> list[str]:
    with nmt.Translator.load(model, precision="fp32") as translator:
        sides = [list(zip(*pairs, strict=True)) for pairs in test_sets]
        return [f"{corpus_bleu(translator.translate(one), [other]).score:.2f}" for one, other in sides]


def run(args: Namespace, work: Path) -> None:
    logging.getLogger("nmt").setLevel(logging.WARNING)
    rng, old, new = random.Random(args.seed), read(src=args.sources, tgt=args.references), read(path=args.test)
    pairs, new = rng.sample(read(path=args.train), args.pairs), rng.sample(new, min(len(new), _TEST_PAIRS))
    rows = [["before", *scores(args.model, old, new)]]
    source, target = (str(write_lines(work / f"side{side}", (pair[side] for pair in pairs))) for side in (0, 1))
    for number, rate in enumerate([None, *args.rates]):
        config = nmt.TrainConfig(out=str(work / f"run{number}"), init=args.model, seed=args.seed)
        config.data.train = nmt.CorpusConfig(src=source, tgt=target)
        config.optim.lr, config.train.max_epochs = rate, args.epochs
        rows.append([str(rate or "default"), *scores(nmt.fit(config), old, new)])
    print_table(["optim.lr", "BLEU, old domain", "BLEU, new domain"], rows)
