"""The pairs that a run would train on."""

from contextlib import contextmanager

from helpers import CPU

from nmt.data.prepare import prepare
from nmt.parallel.ranks import Ranks
from nmt.train.loader import data_loader


@contextmanager
def load_data(config, folder):
    with data_loader(config, prepare(config.data, folder), Ranks(CPU)) as both:
        yield both


def epochs(config, folder, count=1):
    """Each epoch's pairs, as text."""
    with load_data(config, folder) as (batches, data):
        result, decode = [[] for _ in range(count)], data.tokenizers.source.decode
        for epoch, pairs in enumerate(result, 1):
            while batches.epochs < epoch:
                rows = next(batches)
                pairs += zip(*(decode(side.lists(rows)) for side in vars(batches.pairs).values()), strict=True)
    return result
