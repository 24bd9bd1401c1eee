"""Odd inputs for a backend's decoding kernels. `ParityCheckBackend` checks each result against the reference."""

import random

import torch
from torch.testing import assert_close

from nmt.ops.backend import REFERENCE
from nmt.ops.cached_attention import ActiveSlots, SlotMask
from nmt.ops.parity import ParityCheckBackend
from nmt.ops.search import ANY, NO_EOS, NONE, AllowedTokens, Beams

EOS = 0


def check_cached_attention(backend, device, dtype, beams, heads, head_width, has_table, tolerance):
    """Slots come in any order, the unused parts of the caches hold NaN, and the last row is dead."""
    capacity, ids = 40, torch.tensor([3, 0, 2, 4], device=device)
    positions, lengths = (torch.tensor(one, device=device) for one in ([37, 0, 5, 0], [1, 1, 33, 40, 1]))
    is_live = (ids < 4)[:, None].repeat(1, beams)
    table = torch.randn(heads, 9, device=device) if has_table else None
    backpointers = torch.randint(beams, (5, beams, capacity), device=device)
    mask = SlotMask(ActiveSlots(ids, positions, is_live, 38, capacity), table, backpointers)
    own, source = (torch.randn(capacity, 5, count, 2, heads, head_width).to(device, dtype) for count in (beams, 1))
    steps = torch.arange(capacity, device=device)[:, None]
    own[steps >= torch.zeros_like(lengths).index_copy(0, ids, positions)], source[steps >= lengths] = (
        torch.nan,
        torch.nan,
    )
    joined = torch.randn(4, beams, 3, heads, head_width).to(device, dtype)
    query, fresh, expected_cache = joined[:, :, 0], joined[:, :, 1:], own.clone()

    expected = REFERENCE.self_attention(query.float(), fresh, expected_cache, mask, 0.2)
    assert_close(backend.self_attention(query, fresh, own, mask, 0.2)[:3].float(), expected[:3], atol=tolerance, rtol=0)
    assert_close(own[:, :4], expected_cache[:, :4], atol=0, rtol=0, equal_nan=True)
    mask = mask._replace(backpointers=None, source_lengths=lengths)
    expected = REFERENCE.cross_attention(query.float(), source, mask, 0.2)
    assert_close(backend.cross_attention(query, source, mask, 0.2)[:3].float(), expected[:3], atol=tolerance, rtol=0)


def check_top_k(backend, device, dtype, size, k):
    scores = torch.randn(9, size + 3) * 3
    scores[0], scores[1], scores[2, 1:] = scores[0].sort().values, scores[1].round(), -torch.inf
    scores[3, ::1024], scores[4, EOS] = 20 - torch.rand(len(scores[3, ::1024])), 50  # the best share a lane; EOS leads
    scores, suppressed = scores.to(device, dtype)[:, :size], torch.arange(size, device=device)[1::3]
    forced = torch.tensor([ANY, ANY, ANY, ANY, NO_EOS, size - 1, min(1, size - 1), NONE, EOS], device=device)
    allowed = AllowedTokens(forced, suppressed, torch.isin(torch.arange(size, device=device), suppressed), EOS)
    for rules, are_logits in ((None, False), (allowed, False), (allowed, True)):
        values, tokens = ParityCheckBackend(backend).top_k(scores.clone(), k, rules, are_logits)
        assert all(len(row[real].unique()) == real.sum() for row, real in zip(tokens, values > -torch.inf, strict=True))
    scores[0], scores[1, -1] = torch.nan, torch.nan
    values, tokens = backend.top_k(scores, k, allowed, are_logits=True)
    assert not (values[:2] > -torch.inf).any() and 0 <= tokens.min() <= tokens.max() < size


def check_beam_updates(backend, device, width, count, steps):
    """Coarse scores give many ties. Sentences end at their own times, and one meets NaN."""
    draw, beams, slots = random.Random(width), Beams.empty(6, width, steps + 1, device), torch.tensor([4, 0, 5, 2, 1])
    beams.log_probs[:5, 0], beams.remaining[:] = 0, torch.tensor([width, 1, width, width, 99, width])
    beams.awaits_top_eos[2], beams.length_penalties[:] = 1, torch.tensor([1, 0, 0.6, 1, 2, 1])
    compared = ParityCheckBackend(backend)
    for step in range(steps):
        log_probs = (torch.randint(-12, 1, (5, width, count)) / 4 - torch.rand(1)).sort(descending=True).values
        rows = [draw.sample(range(3 * count + 3), count) for _ in range(5 * width)]
        log_probs[1, -1] = torch.nan if step == 2 else log_probs[1, -1]
        tokens = torch.tensor(rows, device=device).view(5, width, count)
        compared.update_beams(beams, slots.to(device), log_probs.to(device), tokens, EOS, step + 1)
    assert beams.finished_scores.isfinite().any() and beams.lengths[3] == 0 < beams.lengths.max()
