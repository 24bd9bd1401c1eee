// Top-k and the beam search update. The references are in ops/search.py.
#pragma once

#include "rows.h"

constexpr Index ANY = -1, NO_EOS = -2, NONE = -3;  // values of `forced` that force no token

// The k best so far, in descending order. In a tie, the earlier token wins.
struct TopK {
    float* values;
    Index* tokens;
    Index k;

    void insert(float value, Index token) const {
        if (!(value > values[k - 1])) return;
        Index index = k - 1;
        for (; index > 0 && value > values[index - 1]; index--)
            values[index] = values[index - 1], tokens[index] = tokens[index - 1];
        values[index] = value, tokens[index] = token;
    }
};

// Few scores beat the current k-th best, so most blocks are skipped whole. Returns the row's maximum.
template <class IsAllowed>
INLINE float rank(const float* x, Index size, TopK best, IsAllowed is_allowed) {
    constexpr Index BLOCK = 4 * LANES;
    Floats max = broadcast(-INF);
    for (Index start = 0; start < size; start += BLOCK) {
        Index count = std::min(BLOCK, size - start);
        Floats block = broadcast(-INF);
        auto visit = [&](Index i, auto lanes) { block = maximum(load(x + start + i, lanes, -INF), block); };
        count == BLOCK ? for_each_vector(BLOCK, visit) : for_each_vector(count, visit);
        max = maximum(max, block);
        if (!lane_bits(block > best.values[best.k - 1])) continue;
        for_each_vector(count, [&](Index i, auto lanes) {
            unsigned bits = lane_bits(load(x + start + i, lanes, -INF) > best.values[best.k - 1]);
            for (; bits; bits &= bits - 1)
                if (Index token = start + i + __builtin_ctz(bits); is_allowed(token)) best.insert(x[token], token);
        });
    }
    return reduce_max(max);
}

// `forced` and `is_suppressed` are both null if any token is allowed. With a shortlist, `shortlists` [slots, size] has
// the token of each column, and each `beams` rows belong to one of `slots`.
EXPORTED top_k(
    const float* scores, Index rows, Index size, Index k, Index are_logits, const Index* forced,
    const bool* is_suppressed, Index eos, const Index* shortlists, const Index* slots, Index beams, float* values,
    Index* tokens, Index threads
) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 1)
    for (Index row = 0; row < rows; row++) {
        const float* x = scores + row * size;
        TopK best{values + row * k, tokens + row * k, k};
        std::fill_n(best.values, k, -INF), std::fill_n(best.tokens, k, 0);
        Index rule = forced ? forced[row] : ANY;
        if (rule == NONE) continue;
        const Index* shortlist = shortlists ? shortlists + slots[row / beams] * size : nullptr;
        auto token_at = [&](Index column) { return shortlist ? shortlist[column] : column; };
        auto is_allowed = [&](Index column) {
            return !forced || !(is_suppressed[token_at(column)] || (rule == NO_EOS && token_at(column) == eos));
        };
        if (rule >= 0) {
            Index column = shortlist ? std::find(shortlist, shortlist + size, rule) - shortlist : rule;
            if (column < size) best.insert(x[column], column);
        }
        float shift = rule >= 0 ? row_max(x, size) : rank(x, size, best, is_allowed);
        std::transform(best.tokens, best.tokens + k, best.tokens, token_at);
        if (!are_logits) continue;
        float log_sum = log_sum_exp(x, size, shift);
        for (Index i = 0; i < k; i++) best.values[i] = best.values[i] - shift - log_sum;
    }
    return true;
}

// It mirrors `Beams` in ops/search.py.
struct Beams {
    Index *tokens, *backpointers, *last;
    float* log_probs;
    Index* lengths;
    float* length_penalties;
    Index *remaining, *awaits_top_eos, *finished_tokens, *finished_lengths;
    float *finished_log_probs, *finished_scores;
};

// Each beam's candidates are sorted, best first, so a merge finds the best overall.
EXPORTED update_beams(
    const Beams* state, const Index* slots, Index rows, Index width, Index count, Index capacity,
    const float* log_probs, const Index* tokens, Index eos, Index* picks, Index
) {
    const Beams& beams = *state;
    Scratch<Index> taken(width), old(width * capacity);
    Scratch<float> totals(width);
    if (!(taken && old && totals)) return false;
    for (Index row = 0; row < rows; row++, log_probs += width * count, tokens += width * count, picks += width) {
        Index slot = slots[row], first = slot * width, length = beams.lengths[slot], kept = 0;
        std::fill_n(taken.get(), width, 0);
        for (Index rank = 0; rank < 2 * width && kept < width; rank++) {
            float total = -INF;
            Index parent = -1;
            for (Index beam = 0; beam < width; beam++) {
                float sum =
                    taken[beam] < count ? beams.log_probs[first + beam] + log_probs[beam * count + taken[beam]] : -INF;
                if (sum > total) total = sum, parent = beam;
            }
            if (parent < 0) break;
            Index pick = parent * count + taken[parent]++;
            if (tokens[pick] != eos) picks[kept] = pick, totals[kept++] = total;
            if (tokens[pick] != eos || rank >= width) continue;
            beams.remaining[slot]--, beams.awaits_top_eos[slot] &= rank > 0;
            float score = total / std::pow(float(length + 1), beams.length_penalties[slot]);
            float* scores = beams.finished_scores;
            Index worst = std::min_element(scores + first, scores + first + width) - scores;
            if (!(score > scores[worst])) continue;
            scores[worst] = score, beams.finished_log_probs[worst] = total, beams.finished_lengths[worst] = length;
            std::copy_n(beams.tokens + (first + parent) * capacity, length, beams.finished_tokens + worst * capacity);
        }
        if (beams.remaining[slot] <= 0 && !beams.awaits_top_eos[slot]) kept = 0;
        std::fill(picks + kept, picks + width, 0), std::fill(totals.get() + kept, totals.get() + width, -INF);
        for (Index* table : {beams.tokens + first * capacity, beams.backpointers + first * capacity}) {
            for (Index beam = 0; beam < width; beam++)
                std::copy_n(table + picks[beam] / count * capacity, length, &old[beam * length]);
            for (Index beam = 0; beam < width; beam++)
                std::copy_n(&old[beam * length], length, table + beam * capacity);
        }
        for (Index beam = 0; beam < width; beam++) {
            Index index = (first + beam) * capacity + length;
            beams.tokens[index] = beams.last[first + beam] = tokens[picks[beam]];
            beams.backpointers[index] = picks[beam] / count, beams.log_probs[first + beam] = totals[beam];
        }
        beams.lengths[slot] += kept > 0;
    }
    return true;
}
