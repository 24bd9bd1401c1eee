"""Fused log-softmax and top-k, and the beam search update. The references are in ops/search.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nmt.ops import search
from nmt.ops.cuda import launch
from nmt.ops.search import AllowedTokens, Beams

ANY, NO_EOS, NONE = (tl.constexpr(rule) for rule in (search.ANY, search.NO_EOS, search.NONE))
_MAX_LANES, _ROUNDS = 1024, 4  # a tile has _ROUNDS tokens of each lane, so that their loads overlap
_HISTORY_TILE_ELEMENTS = 256  # over all beams of a slot


@triton.jit(do_not_specialize=["k", "eos"])
def top_k_kernel(
    scores: tl.tensor, stride: tl.tensor, forced: tl.tensor, is_suppressed: tl.tensor, eos: tl.tensor,
    values: tl.tensor, tokens: tl.tensor, k: tl.tensor, SIZE: tl.constexpr, ARE_LOGITS: tl.constexpr,
    LANES: tl.constexpr, DEPTH: tl.constexpr, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    """One program per row, which it reads once. Lane i keeps the best of the tokens i, i + LANES, and so on.

    The overall best token is the best of some lane. After it is taken, only that lane is read again for its next best.
    """
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    scores += row * stride
    rule = tl.full([], ANY, tl.int32)
    if forced is not None:
        rule = tl.load(forced + row).to(tl.int32)
    best, best_tokens = tl.full([LANES], -float("inf"), tl.float32), lanes
    row_max, sums = tl.full([], -3e38, tl.float32), tl.zeros([LANES], tl.float32)
    tile = tl.arange(0, ROUNDS)[:, None] * LANES + lanes[None, :]
    for start in range(0, tl.where(rule == NONE, 0, SIZE), ROUNDS * LANES):
        x = tl.load(scores + start + tile, start + tile < SIZE, -float("inf")).to(tl.float32)
        tile_best = tl.max(x, 0)
        first = tl.min(tl.where(x == tile_best[None, :], tile, SIZE), 0)
        best_tokens = tl.where(tile_best > best, start + first, best_tokens)
        best = tl.where(tile_best > best, tile_best, best)
        if ARE_LOGITS:
            new_max = tl.maximum(row_max, tl.max(tile_best, 0))
            sums, row_max = sums * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max), 0), new_max
    log_total = tl.log(tl.maximum(tl.sum(sums, 0), 1.0, propagate_nan=tl.PropagateNan.ALL))
    if rule >= 0:
        score = tl.load(scores + rule).to(tl.float32)
        best = tl.where(lanes == rule % LANES, tl.where(score == score, score, -float("inf")), -float("inf"))
        best_tokens = tl.where(lanes == rule % LANES, rule, best_tokens)

    rank = tl.full([], 0, tl.int32)
    while rank < k:
        value = tl.max(best, 0)
        token = tl.min(tl.where(best == value, best_tokens, SIZE - 1), 0)  # of equal scores, the first wins
        is_taken = tl.full([], 1, tl.int1)
        if forced is not None:
            is_excluded = tl.load(is_suppressed + token) | ((rule == NO_EOS) & (token == eos))
            is_taken = (is_excluded == 0) | (rule >= 0) | (value == -float("inf"))
        tl.store(values + row * k + rank, value - row_max - log_total if ARE_LOGITS else value, is_taken)
        tl.store(tokens + row * k + rank, token, is_taken)
        rank += is_taken.to(tl.int32)
        lane_tokens = token % LANES + tl.arange(0, DEPTH) * LANES
        rest = tl.load(scores + lane_tokens, lane_tokens < tl.where(rule < 0, SIZE, 0), -float("inf")).to(tl.float32)
        rest = tl.where((rest < value) | ((rest == value) & (lane_tokens > token)), rest, -float("inf"))
        next_value = tl.max(rest, 0)
        next_token = tl.min(tl.where(rest == next_value, lane_tokens, SIZE - 1), 0)
        is_lane = lanes == token % LANES
        best, best_tokens = tl.where(is_lane, next_value, best), tl.where(is_lane, next_token, best_tokens)


@triton.jit(do_not_specialize=["eos"])
def update_beams_kernel(
    history: tl.tensor, backpointers: tl.tensor, last: tl.tensor, log_probs: tl.tensor, lengths: tl.tensor,
    length_penalties: tl.tensor, remaining: tl.tensor, awaits_top_eos: tl.tensor, finished_tokens: tl.tensor,
    finished_lengths: tl.tensor, finished_log_probs: tl.tensor, finished_scores: tl.tensor, slots: tl.tensor,
    candidate_log_probs: tl.tensor, candidate_tokens: tl.tensor, picks: tl.tensor, capacity: tl.tensor, eos: tl.tensor,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """One program per slot. Each beam's candidates are sorted, so a merge finds the best of all."""
    row, beams = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_B)
    slot, is_beam = tl.load(slots + row), beams < WIDTH
    first, candidates = slot * WIDTH, row * WIDTH * COUNT
    chosen = tl.zeros([BLOCK_B], tl.int32)
    if tl.load(log_probs + first) > -float("inf"):
        beam_log_probs = tl.load(log_probs + first + beams, is_beam, -float("inf"))
        scores = tl.load(finished_scores + first + beams, is_beam, float("inf"))
        length, left = tl.load(lengths + slot).to(tl.int32), tl.load(remaining + slot).to(tl.int32)
        awaits = tl.load(awaits_top_eos + slot).to(tl.int32)
        penalty = tl.exp(tl.log((length + 1).to(tl.float32)) * tl.load(length_penalties + slot))
        taken, kept = tl.zeros([BLOCK_B], tl.int32), tl.full([], 0, tl.int32)
        totals = tl.full([BLOCK_B], -float("inf"), tl.float32)
        for rank in range(2 * WIDTH):
            indices, has_more = beams * COUNT + taken, is_beam & (taken < COUNT)
            sums = beam_log_probs + tl.load(candidate_log_probs + candidates + indices, has_more, -float("inf"))
            next_tokens = tl.load(candidate_tokens + candidates + indices, has_more, 0).to(tl.int32)
            total, parent = tl.max(tl.where(sums == sums, sums, -float("inf")), 0, return_indices=True)
            is_parent, is_real = beams == parent, total > -float("inf")
            index = tl.sum(tl.where(is_parent, indices, 0), 0)
            is_eos = tl.sum(tl.where(is_parent, next_tokens, 0), 0) == eos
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
            continues = is_real & (is_eos == 0)
            is_next = is_beam & (beams == tl.where(continues, kept, -1))
            chosen, totals = tl.where(is_next, index, chosen), tl.where(is_next, total, totals)
            kept += continues.to(tl.int32)

        is_done = ((left <= 0) & (awaits == 0)) | (kept == 0)
        chosen, totals = tl.where(is_done, 0, chosen), tl.where(is_done, -float("inf"), totals)
        parents, tokens = chosen // COUNT, tl.load(candidate_tokens + candidates + chosen)
        for offset in range(0, length + 1, BLOCK_T):
            columns = offset + tl.arange(0, BLOCK_T)[None, :]
            old, new = (first + parents)[:, None] * capacity + columns, (first + beams)[:, None] * capacity + columns
            is_past, is_written = columns < length, is_beam[:, None] & (columns <= length)
            past_tokens, past_pointers = tl.load(history + old, is_past), tl.load(backpointers + old, is_past)
            tl.debug_barrier()  # all threads read the tile before any overwrites it
            tl.store(history + new, tl.where(is_past, past_tokens, tokens[:, None]), is_written)
            tl.store(backpointers + new, tl.where(is_past, past_pointers, parents[:, None]), is_written)
        tl.store(last + first + beams, tokens, is_beam)
        tl.store(log_probs + first + beams, totals, is_beam)
        tl.store(finished_scores + first + beams, scores, is_beam)
        tl.store(lengths + slot, tl.where(is_done, length, length + 1))
        tl.store(remaining + slot, left)
        tl.store(awaits_top_eos + slot, awaits)
    tl.store(picks + row * WIDTH + beams, chosen, is_beam)


def top_k(scores: Tensor, k: int, allowed: AllowedTokens | None, are_logits: bool) -> tuple[Tensor, Tensor]:
    (rows, size), scores = scores.shape, scores if scores.stride(1) == 1 else scores.contiguous()
    values, tokens = (scores.new_empty(rows, k, dtype=dtype) for dtype in (torch.float32, torch.long))
    rules = (allowed.forced.contiguous(), allowed.is_suppressed, allowed.eos) if allowed else (None, None, 0)
    lanes = min(triton.next_power_of_2(size), _MAX_LANES)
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
        width, count, block, max(_HISTORY_TILE_ELEMENTS // block, 2), **launch(warps=1),
    )  # fmt: skip
    return picks
