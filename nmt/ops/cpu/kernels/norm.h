// Layer norm, or RMS norm if there is no bias.
#pragma once

#include "tensor.h"

// Reads a row scaled to a mean square of 1, after subtracting its mean if `is_centered`.
class StandardizedRow {
    const float* x;
    float mean = 0;

  public:
    float scale = 1;

    INLINE StandardizedRow(const float* x, Index size, bool is_centered, double epsilon) : x(x) {
        Floats sums{}, squares{};
        if (is_centered) for_each_vector(size, [&](Index i, auto count) { sums += load(x + i, count); });
        mean = reduce_sum(sums) / size;
        for_each_vector(size, [&](Index i, auto count) { squares += centered(i, count) * centered(i, count); });
        scale = 1 / std::sqrt(reduce_sum(squares) / size + epsilon);
    }

    INLINE Floats centered(Index i, Index count) const { return load(x + i, count, mean) - mean; }
    INLINE Floats operator()(Index i, Index count) const { return centered(i, count) * scale; }
};

// y may be x.
EXPORTED normalize(
    const float* x, Index rows, Index size, const float* gain, const float* bias, double epsilon, Tensor y,
    Index threads
) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 32) firstprivate(y)
    for (Index row = 0; row < rows; row++) {
        StandardizedRow standard(x + row * size, size, bias, epsilon);
        for_each_vector(size, [&](Index i, auto count) {
            Floats scaled = standard(i, count) * load(gain + i, count);
            y.put(row * size + i, bias ? scaled + load(bias + i, count) : scaled, count);
        });
    }
    return true;
}

// The rows are split into `parts`, each of which adds its gain and bias gradients to its own `sums`: [parts, 2, size].
// `d_residual` is null, or the gradient that reaches x through a residual connection.
EXPORTED normalize_backward(
    const float* x, Index rows, Index size, const float* gain, Index is_centered, double epsilon, Tensor gradient,
    Tensor d_residual, float* d_x, Index parts, float* sums, Index threads
) {
#pragma omp parallel for schedule(static) num_threads(threads) firstprivate(gradient, d_residual)
    for (Index part = 0; part < parts; part++)
        for (Index row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            StandardizedRow standard(x + row * size, size, is_centered, epsilon);
            float *d_gain = sums + 2 * part * size, *d_bias = d_gain + size, *to = d_x + row * size;
            Floats sum{}, dot{};
            for_each_vector(size, [&](Index i, auto count) {
                Floats d_y = gradient.get(row * size + i, count), scaled = d_y * load(gain + i, count);
                Floats value = standard(i, count);
                store(d_gain + i, load(d_gain + i, count) + d_y * value, count);
                store(d_bias + i, load(d_bias + i, count) + d_y, count);
                sum += scaled, dot += scaled * value;
                store(to + i, scaled, count);
            });
            float mean = is_centered ? reduce_sum(sum) / size : 0, mean_dot = reduce_sum(dot) / size;
            for_each_vector(size, [&](Index i, auto count) {
                Floats result = (load(to + i, count) - mean - standard(i, count) * mean_dot) * standard.scale;
                store(to + i, d_residual ? result + d_residual.get(row * size + i, count) : result, count);
            });
        }
    return true;
}
