// activation(x @ weight.T + bias) + residual for inference, with prepacked fp32, bf16 or int8 weights.
#pragma once

#include "activation.h"
#include "gemm.h"

// The vectors are padded to whole panels. It mirrors `Layer` in cpu/linear.py.
struct Layer {
    Index inputs, outputs, weight_bytes;
    const char* panels;
    const float* bias;
    const float* scales;         // int8 only: each output's quantization scale
    const int32_t* weight_sums;  // int8 only: the sum of each output's weights, to correct for the zero point
    Index outputs_bf16;

    Index row_bytes() const { return weight_bytes == 4 ? 4 * inputs : round_up(inputs, 8) * weight_bytes; }
};

// A quantized row's values are (byte - zero_point) * scale.
struct RowScale {
    float scale;
    int32_t zero_point;
};

// Dynamic asymmetric quantization. The reference is `_quantize_rows` in quantization.py.
inline RowScale convert_row(const float* x, Index size, uint8_t* bytes) {
    Floats low{}, high{}, nan_flag{};  // the flag makes the scale NaN if any value is not finite
    for_each_vector(size, [&](Index i, auto count) {
        Floats values = load(x + i, count);
        low = minimum(low, values), high = maximum(high, values), nan_flag += values * 0;
    });
    float below = reduce_max(-low), scale = std::max((reduce_max(high) + below) / 255, 1e-30f), inverse = 1 / scale;
    Ints zero_point = round_to_int(broadcast(below * inverse));
    for_each_vector(size, [&](Index i, auto count) {
        store(bytes + i, (Ints)((Words)round_to_int(load(x + i, count) * inverse) + (Words)zero_point), count);
    });
    return {scale + reduce_sum(nan_flag), std::clamp(zero_point[0], 0, 255)};
}

inline RowScale convert_row(const float* x, Index size, BFloat16* bf16s) {
    for_each_vector(size, [&](Index i, auto count) { store(bf16s + i, load(x + i, count), count); });
    return {1, 0};
}

struct LinearCall {
    Layer layer;
    const void* x;  // in the weights' dtype, or for int8, as uint8 with `row_scales`
    const RowScale* row_scales;
    Index rows;
    Activation activation;
    const float* residual;
    void* y;

    static constexpr Index BLOCK = 264;  // rows that stay in the cache for all panels

    // Call it inside a parallel region: the panels are split among the threads.
    template <class Dot>
    void run() const {
        run_columns<Dot>(layer.outputs);
    }

    template <class Dot>
    void run_columns(Index outputs) const {
        Index panels = round_up(outputs, PANEL) / PANEL;
        Index thread = omp_get_thread_num(), threads = omp_get_num_threads();
        Index start = panels * thread / threads * PANEL, stop = panels * (thread + 1) / threads * PANEL;
        for (Index first = 0; first < rows; first += BLOCK)
            for (Index column = start; column < stop; column += PANEL)
                run_panel<Dot>(first, std::min(first + BLOCK, rows), column, column + PANEL == stop);
    }

    template <class Dot>
    void run_panel(Index first, Index end, Index column, bool is_last) const {
        const Index row_bytes = layer.row_bytes();
        const char* panel = layer.panels + column * row_bytes;
        const char* next = is_last ? panel : panel + PANEL * row_bytes;
        typename Dot::Sums sums[Dot::ROWS][VECTORS];
        for (Index row = first, tile = 0; row < end; row += Dot::ROWS, tile++) {
            Index count = std::min<Index>(Dot::ROWS, end - row);
            const char* ahead = next + tile % VECTORS * LANES * row_bytes;
            const char* inputs = static_cast<const char*>(x) + row * row_bytes;
            dispatch_microkernel<Dot>(count, inputs, row_bytes, panel, ahead, sums);
            if (column + PANEL <= layer.outputs) epilogue(sums, row, count, column, Constant<PANEL>{});
            else epilogue(sums, row, count, column, layer.outputs - column);
        }
    }

    template <class Sums, class Width>
    INLINE void epilogue(Sums (*sums)[VECTORS], Index first, Index count, Index column, Width width) const {
        const LinearCall call = *this;  // a local copy, so the compiler knows that no store aliases it
        for (Index row = first; row < first + count; row++, sums++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                if (v * LANES < width) call.epilogue_vector((*sums)[v], row, column + v * LANES, width - v * LANES);
    }

    template <class Sums>
    INLINE void epilogue_vector(Sums sums, Index row, Index column, Index count) const {
        Floats values = dequantize(sums, row, column) + load(layer.bias + column);
        if (activation != Activation::none) values = activate(values, activation);
        Index index = row * layer.outputs + column;
        if (residual) values += load(residual + index, count);
        if (layer.outputs_bf16) store(static_cast<BFloat16*>(y) + index, values, count);
        else store(static_cast<float*>(y) + index, values, count);
    }

    INLINE Floats dequantize(Floats sums, Index, Index) const { return sums; }

    INLINE Floats dequantize(Ints sums, Index row, Index column) const {
        Ints centered = sums - row_scales[row].zero_point * read<Ints>(layer.weight_sums + column);
        return to_floats(centered) * (row_scales[row].scale * load(layer.scales + column));
    }
};

// Converts each row to T, pads it with zeros, and runs the GEMM.
template <class Dot, class T, class Call>
bool convert_and_multiply(Call call, Index threads) {
    const float* x = static_cast<const float*>(call.x);
    Index inputs = call.layer.inputs, size = round_up(inputs, 8);
    Scratch<T> converted(call.rows * size);
    Scratch<RowScale> row_scales(call.rows);
    if (!converted || !row_scales) return false;
    call.x = converted.get(), call.row_scales = row_scales.get();
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (Index row = 0; row < call.rows; row++) {
            row_scales[row] = convert_row(x + row * inputs, inputs, &converted[row * size]);
            std::fill_n(converted.get() + row * size + inputs, size - inputs, T{});
        }
        call.template run<Dot>();
    }
    return true;
}

template <class Call>
bool multiply(Call call, Index threads) {
    if (call.layer.weight_bytes == 1) return convert_and_multiply<Int8Dot, uint8_t>(call, threads);
#ifdef __AVX512F__
    if (call.layer.weight_bytes == 2) return convert_and_multiply<Bf16Dot, BFloat16>(call, threads);
#endif
#pragma omp parallel num_threads(threads)
    call.template run<Fp32Dot>();
    return true;
}

EXPORTED linear(
    const Layer* layer, const float* x, Index rows, Activation activation, const float* residual, void* y, Index threads
) {
    return multiply(LinearCall{*layer, x, nullptr, rows, activation, residual, y}, threads);
}
