// Kernels that work on each row of a contiguous matrix by itself.
#pragma once

#include <cmath>

#include "numbers.h"

// In place.
EXPORTED log_softmax(float* scores, Index rows, Index size, Index threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        float* x = scores + row * size;
        Floats highest = spread(-INF), sums{};
        along(size, [&](Index i, auto count) { highest = maximum(highest, load(x + i, count, -INF)); });
        float shift = maximum_of(highest);
        along(size, [&](Index i, auto count) { sums += exponential(load(x + i, count, -INF) - shift); });
        float log_sum = std::log(sum_of(sums));
        along(size, [&](Index i, auto count) { store(x + i, load(x + i, count) - shift - log_sum, count); });
    }
    return true;
}

// y = exp(x - shift), where a row's shift is its highest number. `totals` gets each row's shift and sum. y may be x.
EXPORTED exponentiate(const float* scores, Index rows, Index size, Numbers y, float* totals, Index threads) {
#pragma omp parallel for schedule(static) num_threads(threads) firstprivate(y)
    for (Index row = 0; row < rows; row++) {
        const float* x = scores + row * size;
        Floats highest = spread(-INF), sums{};
        along(size, [&](Index i, auto count) { highest = maximum(highest, load(x + i, count, -INF)); });
        float shift = maximum_of(highest);
        along(size, [&](Index i, auto count) {
            Floats values = exponential(load(x + i, count, -INF) - shift);
            sums += values, y.put(row * size + i, values, count);
        });
        totals[2 * row] = shift, totals[2 * row + 1] = sum_of(sums);
    }
    return true;
}

// Rotary positions, in place. The first `heads` of each row turn by its waves: [rows, head_width], sines and then
// cosines. A direction of -1 turns them back.
EXPORTED rotate(
    Numbers x, Index rows, Index size, Index heads, Index head_width, const float* waves, double direction,
    Index threads
) {
    Index half = head_width / 2;
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 32) firstprivate(x)
    for (Index row = 0; row < rows; row++)
        along(half, [&](Index i, auto count) {
            const float* wave = waves + row * head_width + i;
            Floats sine = load(wave, count) * float(direction), cosine = load(wave + half, count);
            for (Index head = 0, place = row * size + i; head < heads; head++, place += head_width) {
                Floats a = x.get(place, count), b = x.get(place + half, count);
                x.put(place, a * cosine - b * sine, count), x.put(place + half, a * sine + b * cosine, count);
            }
        });
    return true;
}

// to[places[i]] = from[origins[i]], where no origins stand for 0, 1, 2... Strides are in bytes.
EXPORTED copy_rows(
    char* to, Index to_stride, const Index* places, const char* from, Index from_stride, const Index* origins,
    Index rows, Index bytes, Index
) {
    for (Index i = 0; i < rows; i++)
        std::memmove(to + places[i] * to_stride, from + (origins ? origins[i] : i) * from_stride, bytes);
    return true;
}

// As in torch, NaN outranks every number.
INLINE bool outranks(float a, float b) { return !(a <= b) && b == b; }

// The k best so far, best first. Of equal scores, the first one wins.
struct Ranking {
    float* values;
    Index* indices;
    Index k, filled = 0;

    void offer(float value, Index index) {
        if (filled == k && !outranks(value, values[k - 1])) return;
        Index place = filled < k ? filled++ : k - 1;
        for (; place > 0 && outranks(value, values[place - 1]); place--)
            values[place] = values[place - 1], indices[place] = indices[place - 1];
        values[place] = value, indices[place] = index;
    }
};

// Few scores beat the k-th best so far, so most vectors are passed over after one comparison.
EXPORTED top_k(const float* scores, Index rows, Index size, Index k, float* values, Index* indices, Index threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        const float* x = scores + row * size;
        Ranking best{values + row * k, indices + row * k, k};
        along(size, [&](Index start, auto count) {
            if (start < k || any(~(load(x + start, count, -INF) <= best.values[k - 1])))
                for (Index i = start; i < start + count; i++) best.offer(x[i], i);
        });
    }
    return true;
}
