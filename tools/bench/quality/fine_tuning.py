"""What fine-tuning on a few pairs gains in their domain, and what it costs on the text that the model was trained on.

python tools/bench_fine_tuning.py runs/ende data/multi30k/val.en data/multi30k/val.de news.train.tsv news.dev.tsv
"""

import argparse
import logging
import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sacrebleu import corpus_bleu

import nmt
from nmt.data.corpus import read_pairs
from tools.bench.measure import print_table

_TEST_PAIRS = 1000


def read(**files: Any) -> list[tuple[str, ...]]:
    return [pair for pair in read_pairs(nmt.CorpusConfig(**files), "data.train", "utf-8") if all(pair)]


def scores(model: str | Path, *test_sets: list[tuple[str, ...]]) -> list[str]:
    with nmt.Translator.load(model, precision="fp32") as translator:
        sides = [list(zip(*pairs, strict=True)) for pairs in test_sets]
        return [f"{corpus_bleu(translator.translate(one), [other]).score:.2f}" for one, other in sides]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("sources", help="a test set of the model's own domain")
    parser.add_argument("references")
    parser.add_argument("train", help="a TSV file of the new domain, from which the pairs are drawn")
    parser.add_argument("test", help="another one to score on")
    parser.add_argument("--pairs", type=int, default=600)
    parser.add_argument("--epochs", type=float, default=5)
    parser.add_argument("--rates", type=float, nargs="*", default=[], help="to try besides the default")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    logging.getLogger("nmt").setLevel(logging.WARNING)
    rng, old, new = random.Random(flags.seed), read(src=flags.sources, tgt=flags.references), read(path=flags.test)
    pairs, new = rng.sample(read(path=flags.train), flags.pairs), rng.sample(new, min(len(new), _TEST_PAIRS))
    rows = [["before", *scores(flags.model, old, new)]]
    for rate in [None, *flags.rates]:
        with TemporaryDirectory() as folder:
            for side, name in enumerate(("src", "tgt")):
                Path(folder, name).write_text("".join(f"{pair[side]}\n" for pair in pairs), encoding="utf-8")
            config = nmt.TrainConfig(out=f"{folder}/run", init=flags.model, seed=flags.seed)
            config.data.train = nmt.CorpusConfig(src=f"{folder}/src", tgt=f"{folder}/tgt")
            config.optim.lr, config.train.max_epochs = rate, flags.epochs
            rows.append([str(rate or "default"), *scores(nmt.fit(config), old, new)])
    print_table(["optim.lr", "BLEU, old domain", "BLEU, new domain"], rows)


if __name__ == "__main__":
    main()
