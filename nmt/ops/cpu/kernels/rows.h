// Row-wise kernels: log-softmax, RoPE and row copies.
#pragma once

#include "tensor.h"

INLINE float row_max(const float* x, Index size) {
    Floats max = broadcast(-INF);
    for_each_vector(size, [&](Index i, auto count) { max = maximum(max, load(x + i, count, -INF)); });
    return reduce_max(max);
}

// Not inlined, so that log_softmax and top_k give bit-identical log-probabilities.
__attribute__((noinline)) inline float log_sum_exp(const float* x, Index size, float shift) {
    Floats sums{};
    for_each_vector(size, [&](Index i, auto count) { sums += fast_exp(load(x + i, count, -INF) - shift); });
    return std::log(reduce_sum(sums));
}

// In place.
EXPORTED log_softmax(float* scores, Index rows, Index size, Index threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        float* x = scores + row * size;
        float shift = row_max(x, size), log_sum = log_sum_exp(x, size, shift);
        for_each_vector(size, [&](Index i, auto count) { store(x + i, load(x + i, count) - shift - log_sum, count); });
    }
    return true;
}

// y = exp(x - shift), where the shift is the row's maximum. `totals` receives each row's shift and sum. y may be x.
EXPORTED exp_shifted(const float* scores, Index rows, Index size, Tensor y, float* totals, Index threads) {
#pragma omp parallel for schedule(static) num_threads(threads) firstprivate(y)
    for (Index row = 0; row < rows; row++) {
        const float* x = scores + row * size;
        Floats sums{};
        float shift = row_max(x, size);
        for_each_vector(size, [&](Index i, auto count) {
            Floats values = fast_exp(load(x + i, count, -INF) - shift);
            sums += values, y.put(row * size + i, values, count);
        });
        totals[2 * row] = shift, totals[2 * row + 1] = reduce_sum(sums);
    }
    return true;
}

// RoPE, in place, on the first `heads` heads of each row. `sin_cos` is [rows, head_width], with the sines first.
// A direction of -1 undoes the rotation, for the backward pass.
EXPORTED apply_rope(
    Tensor x, Index rows, Index size, Index heads, Index head_width, const float* sin_cos, double direction,
    Index threads
) {
    Index half = head_width / 2;
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 32) firstprivate(x)
    for (Index row = 0; row < rows; row++)
        for_each_vector(half, [&](Index i, auto count) {
            const float* sines = sin_cos + row * head_width + i;
            Floats sine = load(sines, count) * float(direction), cosine = load(sines + half, count);
            for (Index head = 0, index = row * size + i; head < heads; head++, index += head_width) {
                Floats a = x.get(index, count), b = x.get(index + half, count);
                x.put(index, a * cosine - b * sine, count), x.put(index + half, a * sine + b * cosine, count);
            }
        });
    return true;
}

// to[indices[i]] = from[sources[i]], or from[i] if `sources` is null. Strides are in bytes.
EXPORTED copy_rows(
    char* to, Index to_stride, const Index* indices, const char* from, Index from_stride, const Index* sources,
    Index rows, Index bytes, Index
) {
    for (Index i = 0; i < rows; i++)
        std::memmove(to + indices[i] * to_stride, from + (sources ? sources[i] : i) * from_stride, bytes);
    return true;
}
