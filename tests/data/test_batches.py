import numpy as np
import pytest
from helpers import CPU, token_pairs
from hypothesis import given
from hypothesis import strategies as st

from nmt.data.config import default_batch_tokens
from nmt.data.sampler import BatchSampler, batch_by_size


@pytest.fixture(scope="module")
def pairs():
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 30, 3000)
    return token_pairs([[4] * n for n in lengths], [[5] * n for n in lengths + rng.integers(-3, 4, 3000)])


@pytest.fixture(params=[700, 2**18], ids=["many pools", "one pool"])
def pools(request, monkeypatch):
    monkeypatch.setattr("nmt.data.sampler._POOL_PAIRS", request.param)


def epoch(stream):
    end, batches = int(stream.epochs) + 1, []
    while stream.epochs < end:
        batches.append(next(stream).tolist())
    return batches


def test_a_batch_holds_shifted_targets_and_only_real_labels():
    batch = token_pairs([[4, 5], [6]], [[7], [8, 9]]).batch(np.arange(2), CPU)
    assert batch.source.tolist() == [[4, 5, 3], [6, 3, 0]]
    assert batch.target.tolist() == [[2, 7, 0], [2, 8, 9]]
    assert batch.labels.tolist() == [7, 3, 8, 9, 3]
    assert batch.label_positions.tolist() == [0, 1, 3, 4, 5]
    assert (batch.source_tokens, batch.target_tokens, batch.padded_tokens) == (5, 5, 12)


@given(st.lists(st.integers(1, 50)), st.integers(1, 120), st.none() | st.integers(1, 5))
def test_batches_are_as_full_as_their_limits_allow(widths, tokens, max_rows):
    widths, expected = sorted(widths), []
    for row, width in enumerate(widths):
        if not expected or (len(expected[-1]) + 1) * width > tokens or len(expected[-1]) == max_rows:
            expected.append([])
        expected[-1].append(row)
    assert [
        rows.tolist() for rows in batch_by_size(np.arange(len(widths)), np.array(widths), tokens, max_rows)
    ] == expected


def test_each_epoch_has_every_pair_once_in_new_batches_with_little_padding(pairs, pools):
    stream = BatchSampler(pairs, 256, seed=1)
    first, second = epoch(stream), epoch(stream)
    for batches in (first, second):
        assert sorted(row for rows in batches for row in rows) == list(range(3000))
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 10
    assert first == epoch(BatchSampler(pairs, 256, seed=1)) != epoch(BatchSampler(pairs, 256, seed=2))
    batches = [pairs.batch(np.array(rows), CPU) for rows in first]
    assert max(max(batch.source.numel(), batch.target.numel()) for batch in batches) <= 256
    assert len(pairs.source.tokens) + len(pairs.target.tokens) > 0.93 * sum(batch.padded_tokens for batch in batches)


def test_any_position_resumes(pairs, pools):
    stream, resumed = BatchSampler(pairs, 2000, seed=1), BatchSampler(pairs, 2000, seed=1)
    while stream.epochs < 2.5:
        resumed.load_state_dict(stream.state_dict())
        assert next(resumed).tolist() == next(stream).tolist()
        assert resumed.epochs == stream.epochs


def test_the_default_batch_grows_with_the_corpus():
    assert [default_batch_tokens(tokens) for tokens in (100, 450_000, 900_000_000)] == [512, 1024, 32_768]
