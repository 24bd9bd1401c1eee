// Kernels that work on each row of a contiguous matrix by itself.
#pragma once

#include <cmath>

#include "vector.h"

// A layer norm, or without a bias, an RMS norm. y may be x.
EXPORTED normalise(
    const float* x, Index rows, Index size, const float* gain, const float* bias, double epsilon, float* y,
    Index threads
) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 32)
    for (Index row = 0; row < rows; row++) {
        const float* from = x + row * size;
        Floats sums{}, squares{};
        if (bias) along(size, [&](Index i, auto count) { sums += load(from + i, count); });
        float mean = sum_of(sums) / size;
        auto centred = [&](Index i, auto count) { return load(from + i, count, mean) - mean; };
        along(size, [&](Index i, auto count) { squares += centred(i, count) * centred(i, count); });
        float scale = 1 / std::sqrt(sum_of(squares) / size + epsilon);
        along(size, [&](Index i, auto count) {
            Floats scaled = centred(i, count) * scale * load(gain + i, count);
            store(y + row * size + i, bias ? scaled + load(bias + i, count) : scaled, count);
        });
    }
    return true;
}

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
