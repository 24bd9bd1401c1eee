// activation(x @ weight.T + bias) + residual, with packed weights in fp32 or int8.
#pragma once

#include "activation.h"
#include "products.h"

// The vectors are padded to whole panels. Mirrored in packed.py.
struct Layer {
    Index inputs, outputs;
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

inline Scale quantise_row(const float* x, Index size, uint8_t* bytes, Index padded_size) {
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
    std::fill(bytes + size, bytes + padded_size, 0);
    return {step + sum_of(poison), std::clamp(zero[0], 0, 255)};
}

struct LinearCall {
    const Layer layer;
    const void* x;  // floats, or bytes with `scales`
    const Scale* scales;
    Index rows, row_bytes;
    Activation activation;
    const float* residual;
    void* y;

    static constexpr Index BLOCK = 264;  // rows that stay in the cache while all panels pass

    // Within a parallel region, the threads share out the panels.
    template <class Product>
    void run() const {
        for (Index first = 0; first < rows; first += BLOCK) {
#pragma omp for schedule(static) nowait
            for (Index column = 0; column < layer.outputs; column += PANEL)
                run_panel<Product>(first, std::min(first + BLOCK, rows), column);
        }
    }

    template <class Product>
    void run_panel(Index first, Index end, Index column) const {
        const char* panel = layer.panels + column * row_bytes;
        const char* next = column + PANEL < layer.outputs ? panel + PANEL * row_bytes : panel;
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

EXPORTED linear(
    const Layer* layer, const float* x, Index rows, Activation activation, const float* residual, void* y, Index threads
) {
    Index inputs = layer->inputs;
    if (!layer->steps) {
        LinearCall call{*layer, x, nullptr, rows, 4 * inputs, activation, residual, y};
#pragma omp parallel num_threads(threads)
        call.run<FloatProduct>();
        return true;
    }
    Index row_bytes = round_up(inputs, 8);
    Scratch<uint8_t> bytes(rows * row_bytes);
    Scratch<Scale> scales(rows);
    if (!bytes || !scales) return false;
    LinearCall call{*layer, bytes.get(), scales.get(), rows, row_bytes, activation, residual, y};
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (Index row = 0; row < rows; row++)
            scales[row] = quantise_row(x + row * inputs, inputs, &bytes[row * row_bytes], row_bytes);
        call.run<ByteProduct>();
    }
    return true;
}
