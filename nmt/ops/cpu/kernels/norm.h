// A layer norm, or without a bias, an RMS norm.
#pragma once

#include <cmath>

#include "tensor.h"

// Reads a row with mean 0, if it is centred, and mean square 1.
class Standardised {
    const float* x;
    float mean = 0;

  public:
    float scale = 1;

    INLINE Standardised(const float* x, Index size, bool is_centred, double epsilon) : x(x) {
        Floats sums{}, squares{};
        if (is_centred) along(size, [&](Index i, auto count) { sums += load(x + i, count); });
        mean = sum_of(sums) / size;
        along(size, [&](Index i, auto count) { squares += centred(i, count) * centred(i, count); });
        scale = 1 / std::sqrt(sum_of(squares) / size + epsilon);
    }

    INLINE Floats centred(Index i, Index count) const { return load(x + i, count, mean) - mean; }
    INLINE Floats operator()(Index i, Index count) const { return centred(i, count) * scale; }
};

// y may be x.
EXPORTED normalise(
    const float* x, Index rows, Index size, const float* gain, const float* bias, double epsilon, Numbers y,
    Index threads
) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 32) firstprivate(y)
    for (Index row = 0; row < rows; row++) {
        Standardised standard(x + row * size, size, bias, epsilon);
        along(size, [&](Index i, auto count) {
            Floats scaled = standard(i, count) * load(gain + i, count);
            y.put(row * size + i, bias ? scaled + load(bias + i, count) : scaled, count);
        });
    }
    return true;
}

// Each of `parts` runs of rows adds its gradients of the gain and the bias to its own sums: [parts, 2, size].
// `bypassed` is null, or the gradient that came round the norm, along a residual connection.
EXPORTED normalise_gradients(
    const float* x, Index rows, Index size, const float* gain, Index is_centred, double epsilon, Numbers gradient,
    Numbers bypassed, float* x_gradient, Index parts, float* sums, Index threads
) {
#pragma omp parallel for schedule(static) num_threads(threads) firstprivate(gradient, bypassed)
    for (Index part = 0; part < parts; part++)
        for (Index row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            Standardised standard(x + row * size, size, is_centred, epsilon);
            float *of_gain = sums + 2 * part * size, *of_bias = of_gain + size, *to = x_gradient + row * size;
            Floats plain{}, aligned{};
            along(size, [&](Index i, auto count) {
                Floats given = gradient.get(row * size + i, count), passed = given * load(gain + i, count);
                Floats value = standard(i, count);
                store(of_gain + i, load(of_gain + i, count) + given * value, count);
                store(of_bias + i, load(of_bias + i, count) + given, count);
                plain += passed, aligned += passed * value;
                store(to + i, passed, count);
            });
            float shift = is_centred ? sum_of(plain) / size : 0, tilt = sum_of(aligned) / size;
            along(size, [&](Index i, auto count) {
                Floats own = (load(to + i, count) - shift - standard(i, count) * tilt) * standard.scale;
                store(to + i, bypassed ? own + bypassed.get(row * size + i, count) : own, count);
            });
        }
    return true;
}
