"""Swivel's and skip-gram's gradients and sampling, checked against their definitions."""

from collections import Counter

import numpy as np
import pytest
import torch
from embedding import count, reference_counts, zipf_lines
from helpers import CPU, write_lines
from torch.nn import functional as F
from torch.testing import assert_close

import nmt
from nmt.embed.skipgram.sampling import PairSampler
from nmt.embed.swivel import loss as shard_loss
from nmt.embed.swivel.loss import Block, Cells, exact_gradients, sampled_gradients
from nmt.embed.swivel.model import Swivel
from nmt.embed.vocabulary import EOL_ID
from nmt.ops.cpu.skipgram import Pairs, mean_loss, sgd_step_batched
from nmt.parallel.ranks import Ranks


def random_shard(fraction):
    rows, columns = (Block(torch.randn(size, 5).double(), torch.randn(size).double()) for size in (11, 10))
    counts = (torch.rand(11, 10) < fraction) * torch.rand(11, 10).double() * 9
    values = counts[counts > 0]
    return rows, columns, Cells(*counts.nonzero().T.contiguous(), values.log(), 0.1 + 0.25 * values.sqrt()), counts


def swivel_loss(scores, counts, weights):
    errors = scores - torch.where(counts > 0, counts, 1).log()
    return torch.where(counts > 0, weights * errors**2 / 2, F.softplus(errors)).sum()


@pytest.mark.parametrize("fraction", [0, 0.3, 1])
@pytest.mark.parametrize("cells_per_batch", [1, 30, 10**6])
def test_swivels_gradients_are_autograds(fraction, cells_per_batch, monkeypatch):
    monkeypatch.setitem(shard_loss._CELLS_PER_BATCH, "cpu", cells_per_batch)
    rows, columns, cells, counts = random_shard(fraction)
    u, v = rows.vectors.clone().requires_grad_(), columns.vectors.clone().requires_grad_()
    loss = swivel_loss(u @ v.T + rows.biases[:, None] + columns.biases, counts, 0.1 + 0.25 * counts.sqrt())
    expected = torch.autograd.grad(loss, (u, v))
    assert_close(exact_gradients(rows, columns, cells)[:2], expected)
    assert_close(sampled_gradients(rows, columns, cells, 11, torch.Generator())[:2], expected)


def test_sampled_gradients_are_unbiased():
    (*shard, _), generator = random_shard(0.3), torch.Generator().manual_seed(0)
    draws = torch.stack([torch.cat(sampled_gradients(*shard, 3, generator)[:2]) for _ in range(1500)])
    errors = (draws.mean(0) - torch.cat(exact_gradients(*shard)[:2])) / draws.std(0) * len(draws) ** 0.5
    assert errors.abs().max() < 4.5 and draws.std(0).min() > 0.1


@pytest.mark.parametrize(("optimizer", "weighting"), [("rmsprop", "sqrt"), ("adagrad", "paper")])
def test_two_epochs_of_swivel_follow_the_formulas(tmp_path, optimizer, weighting):
    lines = zipf_lines(60, words=19)
    folder = count(tmp_path / "shards", input=write_lines(tmp_path / "text", lines), min_count=1, window=1)
    options = nmt.SwivelConfig(optimizer=optimizer, weighting=weighting)
    swivel = Swivel(nmt.EmbedConfig(method="swivel", dim=3, epochs=2, lr=0.01, swivel=options), folder, Ranks(CPU))

    def tables():
        blocks = swivel.tensors()
        return [torch.stack([blocks[f"{s}/{i % 8}"][0, i // 8] for i in range(19)]) for s in ("rows", "columns")]

    kept, cells = reference_counts(lines, 1, 1)
    counts = torch.tensor([[float(cells[a, b]) for b in kept] for a in kept])
    shifts = counts.sum(1, keepdim=True).log1p() + counts.sum(0).log1p() - counts.sum().log1p()
    weights = counts.sqrt() if weighting == "sqrt" else 0.1 + 0.25 * counts.sqrt()
    vectors, squares = tables(), torch.full((2, 19, 3), 1.0 if optimizer == "rmsprop" else 0.1)
    order = np.concatenate([np.random.default_rng([1, 1, epoch]).permutation(64) for epoch in range(2)])
    for step, shard in enumerate(order):
        parts = slice(shard // 8, None, 8), slice(shard % 8, None, 8)
        u, v = (table[part].clone().requires_grad_() for table, part in zip(vectors, parts, strict=True))
        loss = swivel_loss(u @ v.T + shifts[parts], counts[parts], weights[parts]) / (
            3 if optimizer == "rmsprop" else 1
        )
        for table, mean, part, grad in zip(vectors, squares, parts, torch.autograd.grad(loss, (u, v)), strict=True):
            mean[part] = 0.1 * mean[part] + 0.9 * grad**2 if optimizer == "rmsprop" else mean[part] + grad**2
            table[part] -= 0.01 * (1 - step / 128) * grad / (mean[part] + 1e-10).sqrt()
    while swivel.progress < 1:
        swivel.train_round()
    assert_close(tables(), vectors, atol=1e-4, rtol=0)


def test_a_batch_of_skip_gram_is_an_sgd_step():
    table, touched = torch.randn(2 * 9, 4).double(), torch.zeros(18, dtype=torch.uint8)
    pairs = Pairs(torch.tensor([0, 0, 1]), torch.tensor([1, 2, 2]), torch.tensor([[2, 3, 3], [4, 5, 1]]), sharing=2)
    before = table.clone().requires_grad_()
    loss = sum(
        F.softplus(-before[center] @ before[9 + context])
        + sum(F.softplus(before[center] @ before[9 + other]) for other in others)
        for center, context, others in [(0, 1, [2, 3, 3]), (0, 2, [3, 3]), (1, 2, [4, 5, 1])]
    )
    assert mean_loss(table, pairs) == pytest.approx(loss.item() / 3)
    sgd_step_batched(table, touched, pairs, 0.1, batch_size=3)
    assert_close(table, before.detach() - 0.1 * torch.autograd.grad(loss, before)[0])
    assert touched.nonzero()[:, 0].tolist() == [0, 1, 10, 11, 12, 13, 14]


def sample_pairs(tokens, counts, window=1, **options):
    config = nmt.EmbedConfig(skipgram=nmt.SkipGramConfig(**{"subsample": 0} | options)).with_defaults().skipgram
    return PairSampler(np.array(counts), window, config).sample(np.array(tokens, np.int32), np.random.default_rng(0))


def test_a_window_is_drawn_from_1_to_its_size_and_ends_with_its_line():
    pairs = sample_pairs([0, 1, 2, 3, 4, 5, EOL_ID, 6, EOL_ID, EOL_ID, 7, 8, EOL_ID] * 3000, [1] * 9, window=3)
    actual = Counter(zip(pairs.centers.tolist(), pairs.contexts.tolist(), strict=True))
    expected = {(a, b): (4 - abs(a - b)) / 3 for a in range(6) for b in range(6) if 0 < abs(a - b) <= 3}
    assert {pair: n / 3000 for pair, n in actual.items()} == pytest.approx(expected | {(7, 8): 1, (8, 7): 1}, abs=0.03)


def test_frequent_words_are_subsampled_before_windows_are_formed():
    pairs = sample_pairs([1, 0, 2, EOL_ID] * 5000, [98, 1, 1], subsample=0.1)
    actual, ratio = Counter(zip(pairs.centers.tolist(), pairs.contexts.tolist(), strict=True)), 0.1 / 0.98
    assert actual[1, 0] / 5000 == pytest.approx(ratio**0.5 + ratio, abs=0.02) and actual[1, 0] + actual[1, 2] == 5000


@pytest.mark.parametrize(("noise", "sharing"), [("unigram", 1), ("shared", 16)])
def test_negatives_follow_the_counts_to_the_power_of_three_quarters(noise, sharing):
    pairs = sample_pairs([0, 1] * 20_000, [81, 16, 1], noise=noise)
    assert pairs.sharing == sharing and pairs.negatives.shape == (-(-len(pairs.centers) // sharing), 5)
    assert (pairs.negatives.flatten().bincount() / pairs.negatives.numel()).tolist() == pytest.approx(
        [27 / 36, 8 / 36, 1 / 36], abs=0.01
    )


def test_negatives_from_the_batch_are_its_contexts_in_other_orders():
    pairs = sample_pairs(range(300), [1] * 300, noise="batch", batch_size=250)
    for contexts, negatives in zip(pairs.contexts.split(250), pairs.negatives.split(250), strict=True):
        assert (negatives.sort(0).values == contexts.sort().values[:, None]).all()
        assert len({tuple(order.tolist()) for order in (contexts, *negatives.T)}) == 6
