"""What a search does between two steps of the model. The references are in ops/search.py and ops/beams.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nmt.ops import search
from nmt.ops.cuda import launch
from nmt.ops.search import Allowed, Beams

ANY, NO_EOS, NONE = (tl.constexpr(rule) for rule in (search.ANY, search.NO_EOS, search.NONE))
_MOST_LANES, _ROUNDS = 1024, 4  # a tile has that many tokens of each lane, whose loads overlap
_HISTORY_NUMBERS = 256  # in a tile of all beams' tokens


@triton.jit(do_not_specialize=["k", "eos"])
def top_k_kernel(
    scores: tl.tensor, stride: tl.tensor, forced: tl.tensor, is_suppressed: tl.tensor, eos: tl.tensor,
    values: tl.tensor, tokens: tl.tensor, k: tl.tensor, SIZE: tl.constexpr, ARE_LOGITS: tl.constexpr,
    LANES: tl.constexpr, DEPTH: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each row, which it reads once. Lane i keeps the best of the tokens i, i + LANES, and so on.

    The best of all is the best of a lane. Once it is taken, only that lane is read again, for its next best.
    """
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    scores += row * stride
    rule = tl.full([], ANY, tl.int32)
    if forced is not None:
        rule = tl.load(forced + row).to(tl.int32)
    best, best_tokens = tl.full([LANES], -float("inf"), tl.float32), lanes
    highest, sums = tl.full([], -3e38, tl.float32), tl.zeros([LANES], tl.float32)
    tile = tl.arange(0, ROUNDS)[:, None] * LANES + lanes[None, :]
    for start in range(0, tl.where(rule == NONE, 0, SIZE), ROUNDS * LANES):
        given = tl.load(scores + start + tile, start + tile < SIZE, -float("inf")).to(tl.float32)
        newest = tl.max(given, 0)
        first = tl.min(tl.where(given == newest[None, :], tile, SIZE), 0)
        best_tokens = tl.where(newest > best, start + first, best_tokens)
        best = tl.where(newest > best, newest, best)
        if ARE_LOGITS:
            higher = tl.maximum(highest, tl.max(newest, 0))
            sums, highest = sums * tl.exp(highest - higher) + tl.sum(tl.exp(given - higher), 0), higher
    log_sum = tl.log(tl.maximum(tl.sum(sums, 0), 1.0, propagate_nan=tl.PropagateNan.ALL))
    if rule >= 0:
        own = tl.load(scores + rule).to(tl.float32)
        best = tl.where(lanes == rule % LANES, tl.where(own == own, own, -float("inf")), -float("inf"))
        best_tokens = tl.where(lanes == rule % LANES, rule, best_tokens)

    rank = tl.full([], 0, tl.int32)
    while rank < k:
        value = tl.max(best, 0)
        token = tl.min(tl.where(best == value, best_tokens, SIZE - 1), 0)  # of equal scores, the first wins
        is_taken = tl.full([], 1, tl.int1)
        if forced is not None:
            is_banned = tl.load(is_suppressed + token) | ((rule == NO_EOS) & (token == eos))
            is_taken = (is_banned == 0) | (rule >= 0) | (value == -float("inf"))
        tl.store(values + row * k + rank, value - highest - log_sum if ARE_LOGITS else value, is_taken)
        tl.store(tokens + row * k + rank, token, is_taken)
        rank += is_taken.to(tl.int32)
        others = token % LANES + tl.arange(0, DEPTH) * LANES
        left = tl.load(scores + others, others < tl.where(rule < 0, SIZE, 0), -float("inf")).to(tl.float32)
        left = tl.where((left < value) | ((left == value) & (others > token)), left, -float("inf"))
        next_value = tl.max(left, 0)
        next_token = tl.min(tl.where(left == next_value, others, SIZE - 1), 0)
        is_lane = lanes == token % LANES
        best, best_tokens = tl.where(is_lane, next_value, best), tl.where(is_lane, next_token, best_tokens)


@triton.jit(do_not_specialize=["eos"])
def update_beams_kernel(
    history: tl.tensor, backpointers: tl.tensor, last: tl.tensor, log_probs: tl.tensor, lengths: tl.tensor,
    length_penalties: tl.tensor, remaining: tl.tensor, awaits_leader: tl.tensor, finished_tokens: tl.tensor,
    finished_lengths: tl.tensor, finished_log_probs: tl.tensor, finished_scores: tl.tensor, slots: tl.tensor,
    candidate_log_probs: tl.tensor, candidate_tokens: tl.tensor, picks: tl.tensor, capacity: tl.tensor, eos: tl.tensor,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each slot. Each beam's candidates come best first, so the best of all are found by merging."""
    row, beams = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_B)
    slot, is_beam = tl.load(slots + row), beams < WIDTH
    first, candidates = slot * WIDTH, row * WIDTH * COUNT
    chosen = tl.zeros([BLOCK_B], tl.int32)
    if tl.load(log_probs + first) > -float("inf"):
        before = tl.load(log_probs + first + beams, is_beam, -float("inf"))
        scores = tl.load(finished_scores + first + beams, is_beam, float("inf"))
        length, left = tl.load(lengths + slot).to(tl.int32), tl.load(remaining + slot).to(tl.int32)
        awaits = tl.load(awaits_leader + slot).to(tl.int32)
        penalty = tl.exp(tl.log((length + 1).to(tl.float32)) * tl.load(length_penalties + slot))
        taken, kept = tl.zeros([BLOCK_B], tl.int32), tl.full([], 0, tl.int32)
        totals = tl.full([BLOCK_B], -float("inf"), tl.float32)
        for rank in range(2 * WIDTH):
            places, has_more = beams * COUNT + taken, is_beam & (taken < COUNT)
            sums = before + tl.load(candidate_log_probs + candidates + places, has_more, -float("inf"))
            offered = tl.load(candidate_tokens + candidates + places, has_more, 0).to(tl.int32)
            total, parent = tl.max(tl.where(sums == sums, sums, -float("inf")), 0, return_indices=True)
            is_parent, is_real = beams == parent, total > -float("inf")
            place, is_eos = tl.sum(tl.where(is_parent, places, 0), 0), tl.sum(tl.where(is_parent, offered, 0), 0) == eos
            taken += is_parent.to(tl.int32)
            if is_real & is_eos & (rank < WIDTH):
                left, awaits = left - 1, tl.where(rank == 0, 0, awaits)
                lowest, worst = tl.min(scores, 0, return_indices=True)
                if total / penalty > lowest:
                    scores = tl.where(beams == worst, total / penalty, scores)
                    tl.store(finished_log_probs + first + worst, total)
                    tl.store(finished_lengths + first + worst, length)
                    for start in range(0, length, BLOCK_T):
                        steps = start + tl.arange(0, BLOCK_T)
                        ids = tl.load(history + (first + parent) * capacity + steps, steps < length)
                        tl.store(finished_tokens + (first + worst) * capacity + steps, ids, steps < length)
            goes_on = is_real & (is_eos == 0)
            is_next = is_beam & (beams == tl.where(goes_on, kept, -1))
            chosen, totals = tl.where(is_next, place, chosen), tl.where(is_next, total, totals)
            kept += goes_on.to(tl.int32)

        is_done = ((left <= 0) & (awaits == 0)) | (kept == 0)
        chosen, totals = tl.where(is_done, 0, chosen), tl.where(is_done, -float("inf"), totals)
        parents, tokens = chosen // COUNT, tl.load(candidate_tokens + candidates + chosen)
        for offset in range(0, length + 1, BLOCK_T):
            columns = offset + tl.arange(0, BLOCK_T)[None, :]
            old, new = (first + parents)[:, None] * capacity + columns, (first + beams)[:, None] * capacity + columns
            is_past, is_written = columns < length, is_beam[:, None] & (columns <= length)
            past_tokens, past_pointers = tl.load(history + old, is_past), tl.load(backpointers + old, is_past)
            tl.debug_barrier()  # all of this slot has been read before any of it is overwritten
            tl.store(history + new, tl.where(is_past, past_tokens, tokens[:, None]), is_written)
            tl.store(backpointers + new, tl.where(is_past, past_pointers, parents[:, None]), is_written)
        tl.store(last + first + beams, tokens, is_beam)
        tl.store(log_probs + first + beams, totals, is_beam)
        tl.store(finished_scores + first + beams, scores, is_beam)
        tl.store(lengths + slot, tl.where(is_done, length, length + 1))
        tl.store(remaining + slot, left)
        tl.store(awaits_leader + slot, awaits)
    tl.store(picks + row * WIDTH + beams, chosen, is_beam)


def top_k(scores: Tensor, k: int, allowed: Allowed | None, are_logits: bool) -> tuple[Tensor, Tensor]:
    (rows, size), scores = scores.shape, scores if scores.stride(1) == 1 else scores.contiguous()
    values, tokens = (scores.new_empty(rows, k, dtype=kind) for kind in (torch.float32, torch.long))
    rules = (allowed.forced.contiguous(), allowed.is_suppressed, allowed.eos) if allowed else (None, None, 0)
    lanes = min(triton.next_power_of_2(size), _MOST_LANES)
    depth = max(triton.next_power_of_2(triton.cdiv(size, lanes)), 2)
    top_k_kernel[(rows,)](
        scores, scores.stride(0), *rules, values, tokens, k, size, are_logits, lanes, depth, _ROUNDS, **launch(warps=4)
    )
    return values, tokens


def update_beams(beams: Beams, slots: Tensor, log_probs: Tensor, tokens: Tensor, eos: int) -> Tensor:
    rows, width, count = tokens.shape
    picks, block = tokens.new_empty(rows, width), triton.next_power_of_2(width)
    update_beams_kernel[(rows,)](
        *beams, slots, log_probs.float().contiguous(), tokens.contiguous(), picks, beams.tokens.size(2), eos,
        width, count, block, max(_HISTORY_NUMBERS // block, 2), **launch(warps=1),
    )  # fmt: skip
    return picks
