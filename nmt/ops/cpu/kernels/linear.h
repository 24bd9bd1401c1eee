// activation(x @ weight.T + bias) + residual, with packed weights in fp32, bf16 or int8.
#pragma once

#include <omp.h>

#include "activation.h"
#include "gemm.h"

// The vectors are padded to whole panels. Mirrored in cpu/linear.py.
struct Layer {
    Index inputs, outputs, weight_bytes;
    const char* panels;
    const float* bias;
    const float* steps;    // int8 only: what 1 stands for in each output's weights
    const int32_t* totals;  // int8 only: the sum of each output's weights
    Index gives_bf16;
};

// A row's values are (byte - zero) * step.
struct Scale {
    float step;
    int32_t zero;
};

inline Scale round_row(const float* x, Index size, uint8_t* bytes) {
    Floats low{}, high{}, poison{};  // the last becomes NaN if a value is not finite, and passes that on
    along(size, [&](Index i, auto count) {
        Floats values = load(x + i, count);
        low = minimum(low, values), high = maximum(high, values), poison += values * 0;
    });
    float below = maximum_of(-low), step = std::max((maximum_of(high) + below) / 255, 1e-30f), inverse = 1 / step;
    Ints zero = rounded(spread(below * inverse));
    along(size, [&](Index i, auto count) {
        store(bytes + i, (Ints)((Words)rounded(load(x + i, count) * inverse) + (Words)zero), count);
    });
    return {step + sum_of(poison), std::clamp(zero[0], 0, 255)};
}

inline Scale round_row(const float* x, Index size, BFloat16* halves) {
    along(size, [&](Index i, auto count) { store(halves + i, load(x + i, count), count); });
    return {1, 0};
}

struct LinearCall {
    const Layer layer;
    const void* x;  // as wide as the weights; bytes go with `scales`
    const Scale* scales;
    Index rows, row_bytes;
    Activation activation;
    const float* residual;
    void* y;

    static constexpr Index BLOCK = 264;  // rows that stay in the cache while all panels pass

    // Within a parallel region, the threads share out the panels.
    template <class Product>
    void run() const {
        Index panels = round_up(layer.outputs, PANEL) / PANEL;
        Index thread = omp_get_thread_num(), threads = omp_get_num_threads();
        Index start = panels * thread / threads * PANEL, stop = panels * (thread + 1) / threads * PANEL;
        for (Index first = 0; first < rows; first += BLOCK)
            for (Index column = start; column < stop; column += PANEL)
                run_panel<Product>(first, std::min(first + BLOCK, rows), column, column + PANEL == stop);
    }

    template <class Product>
    void run_panel(Index first, Index end, Index column, bool is_last) const {
        const char* panel = layer.panels + column * row_bytes;
        const char* next = is_last ? panel : panel + PANEL * row_bytes;
        typename Product::Sums sums[Product::ROWS][VECTORS];
        for (Index row = first, tile = 0; row < end; row += Product::ROWS, tile++) {
            Index count = std::min<Index>(Product::ROWS, end - row);
            const char* ahead = next + tile % VECTORS * LANES * row_bytes;
            multiply_rows<Product>(count, static_cast<const char*>(x) + row * row_bytes, row_bytes, panel, ahead, sums);
            if (column + PANEL <= layer.outputs) finish(sums, row, count, column, Constant<PANEL>{});
            else finish(sums, row, count, column, layer.outputs - column);
        }
    }

    template <class Sums, class Width>
    INLINE void finish(Sums (*sums)[VECTORS], Index first, Index count, Index column, Width width) const {
        const LinearCall call = *this;  // a copy, which the compiler knows that no store can change
        for (Index row = first; row < first + count; row++, sums++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                if (v * LANES < width) call.finish_vector((*sums)[v], row, column + v * LANES, width - v * LANES);
    }

    template <class Sums>
    INLINE void finish_vector(Sums sums, Index row, Index column, Index count) const {
        Floats values = scaled(sums, row, column) + load(layer.bias + column);
        if (activation != Activation::none) values = activate(values, activation);
        Index place = row * layer.outputs + column;
        if (residual) values += load(residual + place, count);
        if (layer.gives_bf16) store(static_cast<BFloat16*>(y) + place, values, count);
        else store(static_cast<float*>(y) + place, values, count);
    }

    INLINE Floats scaled(Floats sums, Index, Index) const { return sums; }

    INLINE Floats scaled(Ints sums, Index row, Index column) const {
        Ints centred = sums - scales[row].zero * read<Ints>(layer.totals + column);
        return to_floats(centred) * (scales[row].step * load(layer.steps + column));
    }
};

// Rounds each row to `Number`s, pads it with zeros, and multiplies.
template <class Product, class Number>
bool multiply_rounded(LinearCall call, Index threads) {
    const float* x = static_cast<const float*>(call.x);
    Index inputs = call.layer.inputs, size = round_up(inputs, 8);
    Scratch<Number> numbers(call.rows * size);
    Scratch<Scale> scales(call.rows);
    if (!numbers || !scales) return false;
    call.x = numbers.get(), call.scales = scales.get(), call.row_bytes = size * sizeof(Number);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (Index row = 0; row < call.rows; row++) {
            scales[row] = round_row(x + row * inputs, inputs, &numbers[row * size]);
            std::fill_n(numbers.get() + row * size + inputs, size - inputs, Number{});
        }
        call.run<Product>();
    }
    return true;
}

EXPORTED linear(
    const Layer* layer, const float* x, Index rows, Activation activation, const float* residual, void* y, Index threads
) {
    LinearCall call{*layer, x, nullptr, rows, 4 * layer->inputs, activation, residual, y};
    if (layer->weight_bytes == 1) return multiply_rounded<ByteProduct, uint8_t>(call, threads);
#ifdef __AVX512F__
    if (layer->weight_bytes == 2) return multiply_rounded<HalfProduct, BFloat16>(call, threads);
#endif
#pragma omp parallel num_threads(threads)
    call.run<FloatProduct>();
    return true;
}
