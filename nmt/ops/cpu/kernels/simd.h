// SIMD vectors as wide as this build's instruction set, and the arithmetic that the kernels share.
#pragma once

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

using Index = int64_t;
template <Index value>
using Constant = std::integral_constant<Index, value>;

#ifdef __AVX512F__
constexpr int LANES = 16;
#define INTRINSIC(name) _mm512_##name
using Register = __m512i;
#else
constexpr int LANES = 8;
#define INTRINSIC(name) _mm256_##name
using Register = __m256i;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

enum class BFloat16 : uint16_t {};

constexpr float INF = std::numeric_limits<float>::infinity();

constexpr Index round_up(Index size, Index unit) { return (size + unit - 1) / unit * unit; }

template <class Vector>
INLINE Vector read(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE Floats broadcast(float value) { return INTRINSIC(set1_ps)(value); }
inline Floats maximum(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }  // b, if either is NaN
INLINE Floats minimum(Floats a, Floats b) { return INTRINSIC(min_ps)(a, b); }
INLINE Floats fmadd(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE Floats to_floats(Ints values) { return INTRINSIC(cvtepi32_ps)((Register)values); }
INLINE Ints round_to_int(Floats values) { return (Ints)INTRINSIC(cvtps_epi32)(values); }

INLINE Floats load(const float* from) { return read<Floats>(from); }

INLINE void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

INLINE void store(BFloat16* to, Floats values) {
    Words bits = (Words)values, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    Register wide = (Register)((values == values ? nearest_even : bits) >> 16);
#ifdef __AVX512F__
    __m256i bf16s = _mm512_cvtepi32_epi16(wide);
#else
    __m128i bf16s = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
#endif
    std::memcpy(to, &bf16s, sizeof bf16s);
}

// Values below 0 or above 255 are clamped.
INLINE void store(uint8_t* to, Ints values) {
#ifdef __AVX512F__
    __m128i bytes = _mm512_cvtusepi32_epi8(_mm512_max_epi32((Register)values, Register{}));
#else
    Register both = (Register)values;
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
    __m128i bytes = _mm_packus_epi16(words, words);
#endif
    std::memcpy(to, &bytes, LANES);
}

// For the tail of a row, where only `count` values remain.
INLINE Floats load(const float* from, Index count, float padding = 0) {
    if (count >= LANES) return load(from);
    float values[LANES];
    std::fill(std::copy_n(from, count, values), values + LANES, padding);
    return load(values);
}

template <class T, class Vector>
INLINE void store(T* to, Vector vector, Index count) {
    if (count >= LANES) return store(to, vector);
    T values[LANES];
    store(values, vector);
    std::copy_n(values, count, to);
}

// Calls visit(start, count) for each vector of a row. The count is a compile-time constant, except in the tail.
template <class Visit>
INLINE void for_each_vector(Index size, Visit visit) {
    Index start = 0;
    for (; start + LANES <= size; start += LANES) visit(start, Constant<LANES>{});
    if (start < size) visit(start, size - start);
}

// A bit for each lane that is true.
INLINE unsigned lane_bits(Ints is_true) {
#ifdef __AVX512F__
    return _mm512_test_epi32_mask((Register)is_true, (Register)is_true);
#else
    return _mm256_movemask_ps((Floats)is_true);
#endif
}

// Lane i of the result is lane pick(i) of the concatenation of a and b.
template <class Pick, int... lanes>
INLINE Floats shuffle(Floats a, Floats b, Pick pick, std::integer_sequence<int, lanes...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, pick(lanes)...);
#else
    return __builtin_shuffle(a, b, Ints{pick(lanes)...});
#endif
}

template <class Pick>
INLINE Floats shuffle(Floats a, Floats b, Pick pick) {
    return shuffle(a, b, pick, std::make_integer_sequence<int, LANES>{});
}

template <int... lanes>
INLINE Ints lane_indices(std::integer_sequence<int, lanes...>) {
    return Ints{lanes...};
}

INLINE Ints lane_indices() { return lane_indices(std::make_integer_sequence<int, LANES>{}); }

template <int STRIDE = 1>
INLINE void transpose(Floats (&square)[LANES]) {
    UNROLLED for (int row = 0; row < LANES; row++) {
        if (row & STRIDE) continue;
        Floats a = square[row], b = square[row + STRIDE];
        square[row] = shuffle(a, b, [](int i) { return i & STRIDE ? i - STRIDE + LANES : i; });
        square[row + STRIDE] = shuffle(a, b, [](int i) { return i & STRIDE ? i + LANES : i + STRIDE; });
    }
    if constexpr (2 * STRIDE < LANES) transpose<2 * STRIDE>(square);
}

// Combines each lane with all lanes that are a multiple of STRIDE away.
template <int STRIDE, class Combine>
INLINE Floats reduce(Floats values, Combine combine) {
    if constexpr (STRIDE == LANES) return values;
    else return reduce<2 * STRIDE>(combine(values, shuffle(values, values, [](int i) { return i ^ STRIDE; })), combine);
}

INLINE float reduce_sum(Floats values) { return reduce<1>(values, std::plus{})[0]; }
INLINE float reduce_max(Floats values) { return reduce<1>(values, maximum)[0]; }

// Lane i of the result is the sum of vectors[i]. It overwrites the vectors.
template <int STRIDE = 1>
INLINE Floats reduce_sums(Floats (&vectors)[LANES]) {
    UNROLLED for (int pair = 0; pair < LANES / STRIDE / 2; pair++) {
        Floats a = vectors[2 * pair], b = vectors[2 * pair + 1];
        vectors[pair] = shuffle(a, b, [](int i) { return i & STRIDE ? i + LANES : i; }) +
                        shuffle(a, b, [](int i) { return (i & STRIDE ? i + LANES : i) ^ STRIDE; });
    }
    if constexpr (2 * STRIDE == LANES) return vectors[0];
    else return reduce_sums<2 * STRIDE>(vectors);
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, accurate to about 2e-7. It is 0 below -87, saturates at 88, and keeps NaN.
INLINE Floats fast_exp(Floats x) {
    x = minimum(broadcast(88), maximum(broadcast(-88), x));
    Ints n = round_to_int(x * 1.44269504f);
    Floats r = x - to_floats(n) * 0.693359375f + to_floats(n) * 2.12194440e-4f;
    Floats series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * (Floats)((Words)(n + 127) << 23);
}

// A temporary buffer, aligned to a cache line. It is null if the allocation fails.
template <class T>
struct Scratch : std::unique_ptr<T[], void (*)(void*)> {
    Scratch(Index count) : Scratch::unique_ptr((T*)allocate(count * sizeof(T)), std::free) {}

    static void* allocate(Index bytes) { return std::aligned_alloc(64, round_up(bytes + 1, 64)); }
};
