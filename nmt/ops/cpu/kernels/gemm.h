// The innermost loop of a matrix product, for each type of weight.
//
// Weights are packed in panels of PANEL outputs: [panels, inputs / group, PANEL, group], where a group is as many
// inputs as fit in 32 bits. A tile is a few rows by one panel, and its sums stay in registers.
#pragma once

#include "simd.h"

constexpr int VECTORS = LANES == 16 ? 4 : 2;  // in a panel: AVX-512 has 32 registers, and AVX2 has 16
constexpr int PANEL = VECTORS * LANES;

struct FloatProduct {
    using Sums = Floats;
    static constexpr int ROWS = 6, GROUPS = 1;  // in a tile, and in a call of `add`

    static INLINE Sums add(Sums sums, const Ints* x, const Ints* weights) {
        return sums + (Floats)*x * (Floats)*weights;
    }
};

#ifdef __AVX512F__
// Not every processor that runs this build has the instruction, so the compiler is not told of it. Python checks.
struct HalfProduct {
    using Sums = Floats;
    static constexpr int ROWS = 6, GROUPS = 1;

    static INLINE Sums add(Sums sums, const Ints* x, const Ints* weights) {
        asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(*x), "v"(*weights));
        return sums;
    }
};
#endif

// Unsigned bytes times signed ones.
struct ByteProduct {
    using Sums = Ints;
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
    static constexpr int ROWS = 6, GROUPS = 1;

    static INLINE Sums add(Sums sums, const Ints* x, const Ints* weights) {
        return (Ints)INTRINSIC(dpbusd_epi32)((Register)sums, (Register)*x, (Register)*weights);
    }
#else
    static constexpr int ROWS = 4, GROUPS = 2;

    // Four products are summed in 16 bits, which saves a multiplication. The weights' scale rules out an overflow.
    static INLINE Sums add(Sums sums, const Ints* x, const Ints* weights) {
        Register first = INTRINSIC(maddubs_epi16)((Register)x[0], (Register)weights[0]);
        Register second = INTRINSIC(maddubs_epi16)((Register)x[1], (Register)weights[1]);
        return sums + (Ints)INTRINSIC(madd_epi16)(INTRINSIC(add_epi16)(first, second), INTRINSIC(set1_epi16)(1));
    }
#endif
};

// `ahead` is a part of the next panel, which is fetched from memory while this one is worked on. A lone row waits for
// memory, so it fetches all of that panel, except the weights of inputs that are zero, as most are after a ReLU.
template <class Product, int ROWS>
__attribute__((noinline)) void multiply_tile(
    const char* x, Index row_bytes, const char* panel, const char* ahead, typename Product::Sums (*result)[VECTORS]
) {
    constexpr int GROUPS = Product::GROUPS, FETCHED = GROUPS * sizeof(Ints) * (ROWS == 1 ? VECTORS : 1);
    typename Product::Sums sums[ROWS][VECTORS];
    UNROLLED for (auto& row : sums) UNROLLED for (auto& sum : row) sum = typename Product::Sums{};
    for (const char* end = x + row_bytes; x < end; x += 4 * GROUPS, panel += 4 * GROUPS * PANEL, ahead += FETCHED) {
        if (ROWS == 1 && !(read<int32_t>(x) | read<int32_t>(x + 4 * (GROUPS - 1)))) continue;
        UNROLLED for (int i = 0; i < FETCHED; i += 64) __builtin_prefetch(ahead + i, 0, 2);
        Ints weights[VECTORS][GROUPS], inputs[GROUPS];
        UNROLLED for (int v = 0; v < VECTORS; v++)
            UNROLLED for (int g = 0; g < GROUPS; g++) weights[v][g] = read<Ints>(panel + 4 * (g * PANEL + v * LANES));
        UNROLLED for (int row = 0; row < ROWS; row++) {
            UNROLLED for (int g = 0; g < GROUPS; g++) inputs[g] = Ints{} + read<int32_t>(x + row * row_bytes + 4 * g);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                sums[row][v] = Product::add(sums[row][v], inputs, weights[v]);
                asm("" : "+v"(sums[row][v]));  // or else GCC copies each sum to another register and back
            }
        }
    }
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int v = 0; v < VECTORS; v++) result[row][v] = sums[row][v];
}

template <class Product, int ROWS = Product::ROWS, class... Arguments>
INLINE void multiply_rows(Index rows, Arguments... arguments) {
    if (rows == ROWS) multiply_tile<Product, ROWS>(arguments...);
    else if constexpr (ROWS > 1) multiply_rows<Product, ROWS - 1>(rows, arguments...);
}
