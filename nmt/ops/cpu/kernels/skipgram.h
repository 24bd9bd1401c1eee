// SGD for skip-gram with negative sampling, one pair at a time. Threads may share a table without locks (Hogwild).
#pragma once

#include "simd.h"

// `table` [2 * words, width] holds the center vectors and then the context vectors. The width is a multiple of 16.
// `negatives` [pairs / sharing, count] has one row for every `sharing` pairs. Changed rows are marked in `touched`.
EXPORTED skipgram(
    float* table, uint8_t* touched, Index words, Index width, const int32_t* centers, const int32_t* contexts,
    const int32_t* negatives, Index pairs, Index count, Index sharing, double rate, Index
) {
    Scratch<float*> rows(count + 1);
    Scratch<float> steps(round_up(count + 1, LANES));
    if (!rows || !steps) return false;
    std::fill_n(steps.get(), round_up(count + 1, LANES), 0.f);
    auto touch = [=](Index row) {
        if (!touched[row]) touched[row] = 1;  // an unconditional store would steal the cache line from other threads
        return table + row * width;
    };
    auto prefetch = [=](Index row) {
        for (Index i = 0; i < width; i += 16) __builtin_prefetch(table + row * width + i, 1, 2);
    };
    for (Index pair = 0; pair < pairs; pair++) {
        Index next = std::min(pair + 2, pairs - 1), targets = 1;
        const int32_t *current = negatives + pair / sharing * count, *upcoming = negatives + next / sharing * count;
        prefetch(centers[next]), prefetch(words + contexts[next]);
        float* center = touch(centers[pair]);
        auto score = [&](const float* row) {
            Floats sum{};
            for (Index i = 0; i < width; i += LANES) sum = fmadd(load(center + i), load(row + i), sum);
            return reduce_sum(sum);
        };
        steps[0] = score(rows[0] = touch(words + contexts[pair]));
        for (Index k = 0; k < count; k++) {
            prefetch(words + upcoming[k]);
            if (current[k] == contexts[pair]) continue;
            steps[targets] = score(rows[targets] = touch(words + current[k]));
            targets++;
        }
        for (Index k = 0; k < targets; k += LANES) {
            Floats labels = lane_indices() + int32_t(k) == 0 ? broadcast(1) : Floats{};
            Floats scores = minimum(broadcast(30), maximum(broadcast(-30), load(&steps[k])));  // avoids subnormal steps
            store(&steps[k], float(rate) * (labels - 1 / (1 + fast_exp(-scores))));
        }
        for (Index i = 0; i < width; i += LANES) {
            Floats before = load(center + i), after = before;
            for (Index k = 0; k < targets; k++) after = fmadd(broadcast(steps[k]), load(rows[k] + i), after);
            for (Index k = 0; k < targets; k++)
                store(rows[k] + i, fmadd(broadcast(steps[k]), before, load(rows[k] + i)));
            store(center + i, after);
        }
    }
    return true;
}
