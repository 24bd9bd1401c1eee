"""How fast one process makes noisy batches from clean text, with no model to feed. Compare a trainer's tokens/s."""

import argparse
import tempfile
import time
from pathlib import Path

import torch

import nmt
from nmt.data.prepare import prepare
from nmt.parallel.ranks import Ranks
from nmt.train.loader import data_loader
from tools.bench.measure import processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clean", help="correct sentences, one on each line")
    config = nmt.TrainConfig.from_recipe("gec")
    config.data.train.clean = parser.parse_args().clean
    torch.set_num_threads(1)  # which leaves none for workers
    with tempfile.TemporaryDirectory() as folder:
        data = prepare(config.data, Path(folder))
        with data_loader(config, data, Ranks(torch.device("cpu"))) as (batches, _):
            while batches.epochs < 1:  # the first pool was made with the lexicon, so time a later epoch
                next(batches)
            started, tokens = time.perf_counter(), 0
            while batches.epochs < 2:
                rows = next(batches)
                tokens += len(batches.pairs.batch(rows, torch.device("cpu"), config.train.edit_weight).labels)
            print(f"{processor()}: {tokens / (time.perf_counter() - started):.0f} target tokens/s")


if __name__ == "__main__":
    main()
