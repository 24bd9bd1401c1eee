"""Time the data loader on one core, with no model to feed. It needs no GPU.

It makes a GPU's batches from a file of pairs, including each epoch's shuffling and bucketing. It also counts the
padding that CUDA graphs add to reach a fixed shape, as a fraction of all tokens, and the number of those shapes.

With --noise, the file has correct sentences, and it times recipe=gec's synthetic noise over the second epoch.
"""

import os
import time
from argparse import Namespace
from collections import Counter
from contextlib import closing
from pathlib import Path

import torch

import nmt
from nmt.data.prepare import prepare
from nmt.data.prepared import open_prepared
from nmt.parallel.ranks import Ranks
from nmt.train.loader import Batching, Prefetcher, data_loader
from nmt.train.perf.cuda_graphs import BucketShape
from tools.bench.measure import flag, print_table, processor

ONE_RANK = Ranks(torch.device("cpu"))
FLAGS = [
    flag("corpus"),
    flag("--noise", help="time synthetic noise instead; the other flags do not apply", action="store_true"),
    flag("--vocab-size", 32_000),
    flag("--batch-tokens", [1024, 4096, 16_384, 25_000]),
    flag("--epochs", 20.0),
]


def time_batches(config: nmt.TrainConfig, tokens: int, epochs: float) -> list[str]:
    config.data.batch_tokens, data = tokens, open_prepared(Path(str(config.out), "prepared"))
    assert data
    real = targets = padded = 0
    shapes: Counter[BucketShape] = Counter()
    started = time.perf_counter()
    with (
        data_loader(config, data, ONE_RANK) as (batches, _),
        closing(Prefetcher(batches, Batching(tokens, True), ONE_RANK)) as prefetcher,
    ):
        while (update := next(prefetcher)).epochs <= epochs:
            for batch in update.micro_batches:
                shapes[shape := BucketShape.for_batch(batch)] += 1
                real, targets = real + batch.padded_tokens, targets + batch.target_tokens
                padded += shape.positions
    rate = targets / (time.perf_counter() - started)
    return [f"{tokens:,}", f"{rate:,.0f}", f"{1 - real / padded:.1%}", f"{len(shapes)} in {shapes.total():,}"]


def time_noise(clean: str, work: Path) -> float:
    config = nmt.TrainConfig.from_recipe("gec")
    config.data.train.clean = clean
    torch.set_num_threads(1)  # which leaves no core for workers
    with data_loader(config, prepare(config.data, work), ONE_RANK) as (batches, _):
        while batches.epochs < 1:  # the first epoch also builds the lexicon
            next(batches)
        started, tokens = time.perf_counter(), 0
        while batches.epochs < 2:
            rows = next(batches)
            tokens += len(batches.pairs.batch(rows, ONE_RANK.device, config.train.edit_weight).labels)
        return tokens / (time.perf_counter() - started)


def run(args: Namespace, work: Path) -> None:
    if args.noise:
        rate = time_noise(args.corpus, work)
        print(f"{processor()}: {rate:,.0f} target tokens/s")
        return
    data = nmt.DataConfig(train=nmt.CorpusConfig(path=args.corpus), vocab_size=args.vocab_size)
    loop = nmt.LoopConfig(max_steps=1, valid_metric="loss", valid_samples=0)
    config = nmt.TrainConfig(out=str(work), data=data, model="transformer_tiny", train=loop, devices="cpu")
    nmt.fit(config)  # only to prepare the corpus
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # the loader's thread inherits it
    print(processor())
    rows = (time_batches(config, tokens, args.epochs) for tokens in args.batch_tokens)
    print_table(["tokens per update", "target tokens/s", "padding", "shapes"], rows)
