// What training does to a product before it is stored, and to a gradient before it is multiplied.
#pragma once

#include "activation.h"
#include "tensor.h"
#include "gemm.h"

// Whether a number is dropped is a hash of its place and the seed, so the backward pass needs no stored mask.
// Mirrored in finish.py.
struct Dropout {
    uint64_t seed, threshold;  // the rate, times 2^32
    double scale;

    INLINE Floats operator()(Floats values, Index place) const {
        if (!threshold) return values;
        Words hash = ((Words)lane_numbers() + uint32_t(place + seed)) * 0x9e3779b1u;
        hash = (hash ^ hash >> 15 ^ uint32_t(seed >> 32)) * 0x85ebca77u;
        hash = (hash ^ hash >> 13) * 0xc2b2ae3du;
        return hash >= uint32_t(threshold) ? values * float(scale) : Floats{};
    }
};

// y = dropout(relu(values + bias)) + residual, with each part optional. Mirrored in finish.py.
struct Finish {
    Numbers y, bias, residual;
    Index columns, has_relu;
    Dropout dropout;

    template <class Count>
    INLINE void operator()(Floats values, Index row, Index column, Count count) const {
        Index place = row * columns + column;
        if (bias) values += bias.get(column, count);
        if (has_relu) values = maximum(Floats{}, values);
        values = dropout(values, place);
        y.put(place, residual ? values + residual.get(place, count) : values, count);
    }

    // From memory, while the tile [count, PANEL] is multiplied.
    INLINE void fetch_tile(Index first, Index count, Index column) const {
        for (Numbers matrix : {y, residual})
            for (Index row = first; matrix && row < first + count; row++)
                for (Index i = 0; i < PANEL; i += matrix.is_bf16 ? 32 : 16) matrix.fetch(row * columns + column + i);
    }

    INLINE void store_tile(const float* tile, Index first, Index count, Index column) const {
        const Finish finish = *this;  // a copy, which the compiler knows that no store can change
        auto store_rows = [&](auto width) __attribute__((always_inline)) {
            for (Index row = first; row < first + count; row++, tile += PANEL)
                UNROLLED for (Index i = 0; i < PANEL; i += LANES)
                    if (i < width) finish(load(tile + i), row, column + i, Index{width - i});
        };
        if (column + PANEL > finish.columns) return store_rows(finish.columns - column);
        // The usual cases get copies of the loop in which the compiler has settled the branches.
        constexpr Constant<PANEL> whole;
        bool is_plain = !(finish.bias || finish.has_relu || finish.residual || finish.dropout.threshold);
        if (is_plain && finish.y.is_bf16) store_rows(whole);
        else if (is_plain) store_rows(whole);
        else if (!(finish.bias || finish.residual) && finish.has_relu && finish.y.is_bf16) store_rows(whole);
        else if (!(finish.bias || finish.has_relu || finish.y.is_bf16 || finish.residual.is_bf16)) store_rows(whole);
        else store_rows(whole);
    }
};

// For a product that was made elsewhere, or for dropout alone.
EXPORTED finish(Numbers x, Index rows, const Finish* call, Index threads) {
    const Finish last = *call;
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * last.columns > 16384) firstprivate(last, x)
    for (Index row = 0; row < rows; row++)
        along(last.columns, [&](Index i, auto count) { last(x.get(row * last.columns + i, count), row, i, count); });
    return true;
}

// Back through dropout(relu(x)): the gradient passes exactly where the output is positive.
EXPORTED relu_gradient(Numbers gradient, Numbers output, Index size, double scale, Numbers to, Index threads) {
    in_parallel(size, threads, [=](Index i, Index count) {
        to.put(i, output.get(i, count) > 0 ? gradient.get(i, count) * float(scale) : Floats{}, count);
    });
    return true;
}

// y = dropout(activation(x) * other), where other may be null.
EXPORTED gate(
    Numbers x, Numbers other, Index size, Activation activation, const Dropout* dropout, Numbers y, Index threads
) {
    in_parallel(size, threads, [=, drop = *dropout](Index i, Index count) {
        Floats values = activate(x.get(i, count), activation);
        y.put(i, drop(other ? values * other.get(i, count) : values, i), count);
    });
    return true;
}

EXPORTED gate_gradients(
    Numbers x, Numbers other, Index size, Activation activation, const Dropout* dropout, Numbers gradient,
    Numbers x_gradient, Numbers other_gradient, Index threads
) {
    in_parallel(size, threads, [=, drop = *dropout](Index i, Index count) {
        Floats values = x.get(i, count), passed = drop(gradient.get(i, count), i);
        auto [share, slope] = share_and_slope(values, activation);
        if (other) other_gradient.put(i, passed * values * share, count), passed *= other.get(i, count);
        x_gradient.put(i, passed * (share + values * slope), count);
    });
    return true;
}
