// The GEMM epilogue for training (bias, ReLU, dropout and residual), gated activations, and their backward passes.
#pragma once

#include "activation.h"
#include "tensor.h"
#include "gemm.h"

// The dropout mask is a hash of the seed and the element's index, so the backward pass needs no stored mask. It mirrors
// `DropoutMask` in epilogue.py.
struct Dropout {
    uint64_t seed, threshold;  // the rate, times 2^32
    double scale;

    INLINE Floats operator()(Floats values, Index index) const {
        if (!threshold) return values;
        Words hash = ((Words)lane_indices() + uint32_t(index + seed)) * 0x9e3779b1u;
        hash = (hash ^ hash >> 15 ^ uint32_t(seed >> 32)) * 0x85ebca77u;
        hash = (hash ^ hash >> 13) * 0xc2b2ae3du;
        return hash >= uint32_t(threshold) ? values * float(scale) : Floats{};
    }
};

// y = dropout(relu(values + bias)) + residual, where each part is optional. It mirrors `_Epilogue` in epilogue.py.
struct Epilogue {
    Tensor y, bias, residual;
    Index columns, has_relu;
    Dropout dropout;

    template <class Count>
    INLINE void operator()(Floats values, Index row, Index column, Count count) const {
        Index index = row * columns + column;
        if (bias) values += bias.get(column, count);
        if (has_relu) values = maximum(Floats{}, values);
        values = dropout(values, index);
        y.put(index, residual ? values + residual.get(index, count) : values, count);
    }

    // Prefetches the tile [count, PANEL] of y and the residual while the GEMM computes it.
    INLINE void prefetch_tile(Index first, Index count, Index column) const {
        for (Tensor matrix : {y, residual})
            for (Index row = first; matrix && row < first + count; row++)
                for (Index i = 0; i < PANEL; i += matrix.is_bf16 ? 32 : 16) matrix.prefetch(row * columns + column + i);
    }

    INLINE void store_tile(const float* tile, Index first, Index count, Index column) const {
        const Epilogue local = *this;  // a local copy, so the compiler knows that no store aliases it
        auto store_rows = [&](auto width) __attribute__((always_inline)) {
            for (Index row = first; row < first + count; row++, tile += PANEL)
                UNROLLED for (Index i = 0; i < PANEL; i += LANES)
                    if (i < width) local(load(tile + i), row, column + i, Index{width - i});
        };
        if (column + PANEL > local.columns) return store_rows(local.columns - column);
        // The branches look redundant, but each common case gets a copy of the loop that the compiler has specialized.
        constexpr Constant<PANEL> full;
        bool is_identity = !(local.bias || local.has_relu || local.residual || local.dropout.threshold);
        if (is_identity && local.y.is_bf16) store_rows(full);
        else if (is_identity) store_rows(full);
        else if (!(local.bias || local.residual) && local.has_relu && local.y.is_bf16) store_rows(full);
        else if (!(local.bias || local.has_relu || local.y.is_bf16 || local.residual.is_bf16)) store_rows(full);
        else store_rows(full);
    }
};

// For the result of torch's GEMM, or for dropout alone.
EXPORTED apply_epilogue(Tensor x, Index rows, const Epilogue* call, Index threads) {
    const Epilogue apply = *call;
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * apply.columns > 16384) firstprivate(apply, x)
    for (Index row = 0; row < rows; row++)
        for_each_vector(apply.columns, [&](Index i, auto count) {
            apply(x.get(row * apply.columns + i, count), row, i, count);
        });
    return true;
}

// The backward pass of dropout(relu(x)): the gradient passes exactly where the output is positive.
EXPORTED relu_backward(Tensor gradient, Tensor output, Index size, double scale, Tensor to, Index threads) {
    parallel_for_each_vector(size, threads, [=](Index i, Index count) {
        to.put(i, output.get(i, count) > 0 ? gradient.get(i, count) * float(scale) : Floats{}, count);
    });
    return true;
}

// y = dropout(activation(x) * other), where other may be null.
EXPORTED gated_activation(
    Tensor x, Tensor other, Index size, Activation activation, const Dropout* dropout, Tensor y, Index threads
) {
    parallel_for_each_vector(size, threads, [=, drop = *dropout](Index i, Index count) {
        Floats values = activate(x.get(i, count), activation);
        y.put(i, drop(other ? values * other.get(i, count) : values, i), count);
    });
    return true;
}

EXPORTED gated_activation_backward(
    Tensor x, Tensor other, Index size, Activation activation, const Dropout* dropout, Tensor gradient,
    Tensor x_gradient, Tensor other_gradient, Index threads
) {
    parallel_for_each_vector(size, threads, [=, drop = *dropout](Index i, Index count) {
        Floats values = x.get(i, count), d_y = drop(gradient.get(i, count), i);
        auto [gate, slope] = gate_and_slope(values, activation);
        if (other) other_gradient.put(i, d_y * values * gate, count), d_y *= other.get(i, count);
        x_gradient.put(i, d_y * (gate + values * slope), count);
    });
    return true;
}
