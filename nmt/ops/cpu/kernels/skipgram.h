// Skip-gram's steps, one pair after another. Several threads may call it on one table at once, without locks.
#pragma once

#include "simd.h"

// table [2 * words, width] holds the centres' vectors and then the contexts'. The width is a multiple of 16.
// negatives [pairs / sharing, count] has one row for `sharing` pairs. Each row that changes is marked in `touched`.
EXPORTED skipgram(
    float* table, uint8_t* touched, Index words, Index width, const int32_t* centres, const int32_t* contexts,
    const int32_t* negatives, Index pairs, Index count, Index sharing, double rate, Index
) {
    Scratch<float*> rows(count + 1);
    Scratch<float> steps(round_up(count + 1, LANES));
    if (!rows || !steps) return false;
    std::fill_n(steps.get(), round_up(count + 1, LANES), 0.f);
    auto visit = [=](Index row) {
        if (!touched[row]) touched[row] = 1;  // a store would take the cache line from the other threads
        return table + row * width;
    };
    auto fetch = [=](Index row) {
        for (Index i = 0; i < width; i += 16) __builtin_prefetch(table + row * width + i, 1, 2);
    };
    for (Index pair = 0; pair < pairs; pair++) {
        Index next = std::min(pair + 2, pairs - 1), targets = 1;
        const int32_t *own = negatives + pair / sharing * count, *ahead = negatives + next / sharing * count;
        fetch(centres[next]), fetch(words + contexts[next]);
        float* centre = visit(centres[pair]);
        auto score = [&](const float* row) {
            Floats sum{};
            for (Index i = 0; i < width; i += LANES) sum = fused(load(centre + i), load(row + i), sum);
            return sum_of(sum);
        };
        steps[0] = score(rows[0] = visit(words + contexts[pair]));
        for (Index k = 0; k < count; k++) {
            fetch(words + ahead[k]);
            if (own[k] == contexts[pair]) continue;
            steps[targets] = score(rows[targets] = visit(words + own[k]));
            targets++;
        }
        for (Index k = 0; k < targets; k += LANES) {
            Floats labels = lane_numbers() + int32_t(k) == 0 ? spread(1) : Floats{};
            Floats scores = minimum(spread(30), maximum(spread(-30), load(&steps[k])));  // else steps are subnormal
            store(&steps[k], float(rate) * (labels - 1 / (1 + exponential(-scores))));
        }
        for (Index i = 0; i < width; i += LANES) {
            Floats before = load(centre + i), after = before;
            for (Index k = 0; k < targets; k++) after = fused(spread(steps[k]), load(rows[k] + i), after);
            for (Index k = 0; k < targets; k++) store(rows[k] + i, fused(spread(steps[k]), before, load(rows[k] + i)));
            store(centre + i, after);
        }
    }
    return true;
}
