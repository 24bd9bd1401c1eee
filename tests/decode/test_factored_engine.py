"""The paths that a GPU takes keep the labels of source factors."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from engines import assert_same, segments_for

import nmt
from nmt.data.batch import TokenPairs
from nmt.data.store import Sentences
from nmt.data.tokenizers.vocabulary import TOKEN_BITS, Vocabulary
from nmt.decode.loading import start_engines
from nmt.decode.replica import Replica

TARGET = Vocabulary(20, 0, 2, 3)
SOURCE = replace(TARGET, factor_sizes=(1000, 3))  # the labels need more than 32 bits
PLAIN = [[4, 5, 6], [7], [8, 9, 10, 11, 12]]
LABELED = [[token + (200 * token << TOKEN_BITS) for token in ids] for ids in PLAIN]


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = nmt.Transformer(SOURCE, TARGET, True, width=16, feed_forward=16, encoder_layers=1, decoder_layers=1)
    for table in model.source_embedding.factors:
        table.weight.data[1:].normal_()
    return model.eval()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("is_varlen", [False, True])
def test_padded_and_varlen_encoding_give_the_same_search(model, monkeypatch, is_varlen, count):
    def search(sources, is_async):
        replica = Replica(model, [SOURCE], TARGET)
        replica.is_async = is_async
        with closing(start_engines(replica, alone=True)) as scheduler:
            return scheduler.submit(segments_for(sources[:count], max_output_length=4))[0].result()

    expected = search(LABELED, False)
    assert expected != search(PLAIN, False)
    monkeypatch.setattr(type(model.head.backend), "has_varlen_kernel", is_varlen)
    assert_same(search(LABELED, True), expected)


def test_a_varlen_batch_has_the_same_loss(model):
    def loss(sources, is_varlen):
        pairs = TokenPairs(Sentences.from_ids(sources, SOURCE), Sentences.from_ids(PLAIN, TARGET))
        return model(pairs.batch(np.arange(3), torch.device("cpu"), is_varlen=is_varlen)).total.item()

    assert model.supports_varlen
    assert loss(LABELED, True) == pytest.approx(loss(LABELED, False), rel=1e-5) != loss(PLAIN, False)
