// The GEMM microkernel, and the dot product for each dtype of weight.
//
// Weights are prepacked in panels of PANEL outputs: [panels, inputs / group, PANEL, group], where a group is as many
// inputs as fit in 32 bits. A tile is a few rows by one panel, and its sums stay in registers.
#pragma once

#include "simd.h"

constexpr int VECTORS = LANES == 16 ? 4 : 2;  // in a panel: AVX-512 has 32 registers, and AVX2 has 16
constexpr int PANEL = VECTORS * LANES;

struct Fp32Dot {
    using Sums = Floats;
    static constexpr int ROWS = 6, GROUPS = 1;  // in a tile, and in a call of `add`

    static INLINE Sums add(Sums sums, const Ints* x, const Ints* weights) {
        return sums + (Floats)*x * (Floats)*weights;
    }
};

#ifdef __AVX512F__
// Inline assembly, because not every CPU that runs this build has the instruction. Python checks before calling it.
struct Bf16Dot {
    using Sums = Floats;
    static constexpr int ROWS = 6, GROUPS = 1;

    static INLINE Sums add(Sums sums, const Ints* x, const Ints* weights) {
        asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(*x), "v"(*weights));
        return sums;
    }
};
#endif

// uint8 activations times int8 weights.
struct Int8Dot {
    using Sums = Ints;
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
    static constexpr int ROWS = 6, GROUPS = 1;

    static INLINE Sums add(Sums sums, const Ints* x, const Ints* weights) {
        return (Ints)INTRINSIC(dpbusd_epi32)((Register)sums, (Register)*x, (Register)*weights);
    }
#else
    static constexpr int ROWS = 4, GROUPS = 2;

    // Four products are summed in 16 bits, which saves a multiplication. `quantize_weight` rules out an overflow.
    static INLINE Sums add(Sums sums, const Ints* x, const Ints* weights) {
        Register first = INTRINSIC(maddubs_epi16)((Register)x[0], (Register)weights[0]);
        Register second = INTRINSIC(maddubs_epi16)((Register)x[1], (Register)weights[1]);
        return sums + (Ints)INTRINSIC(madd_epi16)(INTRINSIC(add_epi16)(first, second), INTRINSIC(set1_epi16)(1));
    }
#endif
};

// `ahead` is a part of the next panel, which is prefetched while this one is multiplied. A single row is bound by
// memory, so it prefetches that whole panel, but skips the weights of zero inputs, which are common after a ReLU.
template <class Dot, int ROWS>
__attribute__((noinline)) void microkernel(
    const char* x, Index row_bytes, const char* panel, const char* ahead, typename Dot::Sums (*result)[VECTORS]
) {
    constexpr int GROUPS = Dot::GROUPS, FETCHED = GROUPS * sizeof(Ints) * (ROWS == 1 ? VECTORS : 1);
    typename Dot::Sums sums[ROWS][VECTORS];
    UNROLLED for (auto& row : sums) UNROLLED for (auto& sum : row) sum = typename Dot::Sums{};
    for (const char* end = x + row_bytes; x < end; x += 4 * GROUPS, panel += 4 * GROUPS * PANEL, ahead += FETCHED) {
        if (ROWS == 1 && !(read<int32_t>(x) | read<int32_t>(x + 4 * (GROUPS - 1)))) continue;
        UNROLLED for (int i = 0; i < FETCHED; i += 64) __builtin_prefetch(ahead + i, 0, 2);
        Ints weights[VECTORS][GROUPS], inputs[GROUPS];
        UNROLLED for (int v = 0; v < VECTORS; v++)
            UNROLLED for (int g = 0; g < GROUPS; g++) weights[v][g] = read<Ints>(panel + 4 * (g * PANEL + v * LANES));
        UNROLLED for (int row = 0; row < ROWS; row++) {
            UNROLLED for (int g = 0; g < GROUPS; g++) inputs[g] = Ints{} + read<int32_t>(x + row * row_bytes + 4 * g);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                sums[row][v] = Dot::add(sums[row][v], inputs, weights[v]);
                asm("" : "+v"(sums[row][v]));  // otherwise GCC copies each sum to another register and back
            }
        }
    }
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int v = 0; v < VECTORS; v++) result[row][v] = sums[row][v];
}

template <class Dot, int ROWS = Dot::ROWS, class... Arguments>
INLINE void dispatch_microkernel(Index rows, Arguments... arguments) {
    if (rows == ROWS) microkernel<Dot, ROWS>(arguments...);
    else if constexpr (ROWS > 1) dispatch_microkernel<Dot, ROWS - 1>(rows, arguments...);
}
