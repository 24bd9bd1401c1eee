"""The data loader's speed on one core, and the filler that CUDA graphs would add to its batches. It needs no GPU."""

import argparse
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import nmt
from nmt.data.prepared import open_prepared
from nmt.parallel.ranks import Ranks
from nmt.train.loader import Batching, Prefetcher, data_loader
from nmt.train.perf.cuda_graphs import BucketShape
from tools.bench.measure import print_table, processor

ALONE = Ranks(torch.device("cpu"))


@contextmanager
def prepared(corpus: Path, vocab_size: int) -> Iterator[nmt.TrainConfig]:
    with TemporaryDirectory() as out:
        data = nmt.DataConfig(train=nmt.CorpusConfig(path=str(corpus)), vocab_size=vocab_size)
        loop = nmt.LoopConfig(max_steps=1, valid_metric="loss", valid_samples=0)
        nmt.fit(config := nmt.TrainConfig(out=out, data=data, model="transformer_tiny", train=loop, devices="cpu"))
        yield config


def measure(config: nmt.TrainConfig, tokens: int, epochs: float) -> list[str]:
    """With each epoch's shuffling and bucketing."""
    config.data.batch_tokens, data = tokens, open_prepared(Path(str(config.out), "prepared"))
    assert data
    real = targets = filled = 0
    shapes: Counter[BucketShape] = Counter()
    started = time.perf_counter()
    with (
        data_loader(config, data, ALONE) as (batches, _),
        closing(Prefetcher(batches, Batching(tokens, True), ALONE)) as feed,
    ):
        while (share := next(feed)).epochs <= epochs:
            for batch in share.micro_batches:
                shapes[shape := BucketShape.for_batch(batch)] += 1
                real, targets = real + batch.padded_tokens, targets + batch.target_tokens
                filled += shape.positions
    rate = targets / (time.perf_counter() - started)
    return [f"{tokens:,}", f"{rate:,.0f}", f"{1 - real / filled:.1%}", f"{len(shapes)} in {shapes.total():,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a file of pairs")
    parser.add_argument("--vocab-size", type=int, default=32_000)
    parser.add_argument("--batch-tokens", type=int, nargs="+", default=[1024, 4096, 16_384, 25_000])
    parser.add_argument("--epochs", type=float, default=20)
    arguments = parser.parse_args()

    with prepared(arguments.corpus, arguments.vocab_size) as config:
        torch.set_num_threads(1)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # the loader's thread inherits it
        print(processor())
        rows = (measure(config, tokens, arguments.epochs) for tokens in arguments.batch_tokens)
        print_table(["tokens in an update", "target tokens/s", "filler", "shapes"], rows)


if __name__ == "__main__":
    main()
