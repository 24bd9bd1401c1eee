// Kernels that work on each row of a contiguous matrix by itself.
#pragma once

#include <cmath>

#include "tensor.h"

INLINE float largest(const float* x, Index size) {
    Floats highest = spread(-INF);
    along(size, [&](Index i, auto count) { highest = maximum(highest, load(x + i, count, -INF)); });
    return maximum_of(highest);
}

// Not inlined, so that log-probabilities are the same to the bit from each kernel that makes them.
__attribute__((noinline)) inline float log_sum_exp(const float* x, Index size, float shift) {
    Floats sums{};
    along(size, [&](Index i, auto count) { sums += exponential(load(x + i, count, -INF) - shift); });
    return std::log(sum_of(sums));
}

// In place.
EXPORTED log_softmax(float* scores, Index rows, Index size, Index threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        float* x = scores + row * size;
        float shift = largest(x, size), log_sum = log_sum_exp(x, size, shift);
        along(size, [&](Index i, auto count) { store(x + i, load(x + i, count) - shift - log_sum, count); });
    }
    return true;
}

// y = exp(x - shift), where a row's shift is its highest number. `totals` gets each row's shift and sum. y may be x.
EXPORTED exponentiate(const float* scores, Index rows, Index size, Numbers y, float* totals, Index threads) {
#pragma omp parallel for schedule(static) num_threads(threads) firstprivate(y)
    for (Index row = 0; row < rows; row++) {
        const float* x = scores + row * size;
        Floats sums{};
        float shift = largest(x, size);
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
