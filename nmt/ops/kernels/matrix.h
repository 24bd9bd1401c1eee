// The products of training, forward and backward, in fp32 or bf16. Weights change with every update, so packing is a
// kernel too. Panels are laid out as in products.h.
#pragma once

#include "finish.h"
#include "products.h"

// Lane i of the result holds, in bf16, lanes i of a and b; or if not interleaved, lanes 2i and 2i + 1 of a and then b.
template <bool IS_INTERLEAVED>
INLINE Floats in_pairs(Floats a, Floats b) {
#ifdef __AVX512F__
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(a) : "v"(a), "v"(b));
    Ints order = lane_numbers() * 0x10001 + (LANES << 16);
    if (IS_INTERLEAVED) return (Floats)_mm512_permutexvar_epi16((Register)order, (Register)a);
#endif
    return a;
}

// Packs [depth, columns], or its transpose if that is what lies in memory.
EXPORTED pack(Numbers from, Index depth, Index columns, Index is_transposed, Numbers panels, Index threads) {
    const Index group = panels.is_bf16 ? 2 : 1, groups = (depth + group - 1) / group;
    const Index width = round_up(columns, PANEL), slabs = (groups + LANES - 1) / LANES;
    auto to = [=](Index word, Index column) {
        return panels.floats() + (column / PANEL * groups + word) * PANEL + column % PANEL;
    };
    if (is_transposed) {
#pragma omp parallel for schedule(static) num_threads(threads) firstprivate(from, to)
        for (Index column = 0; column < width; column += LANES)
            for (Index first = 0; first < groups; first += LANES) {
                Floats square[LANES];
                for (int i = 0; i < LANES; i++) {
                    Index place = (column + i) * depth + first * group;
                    Index left = column + i < columns ? depth - first * group : 0;
                    square[i] = from.get(place, left);
                    if (group == 2) square[i] = in_pairs<false>(square[i], from.get(place + LANES, left - LANES));
                }
                transpose(square);
                for (Index i = 0; i < std::min<Index>(LANES, groups - first); i++) store(to(first + i, column), square[i]);
            }
        return true;
    }
#pragma omp parallel for schedule(static) num_threads(threads) firstprivate(from, to)
    for (Index part = 0; part < 4 * slabs; part++)  // a few rows at a time, so that both sides are read in long runs
        for (Index panel = 0; panel < width; panel += PANEL)
            for (Index word = part * (LANES / 4); word < std::min((part + 1) * (LANES / 4), groups); word++)
                UNROLLED for (Index column = panel; column < panel + PANEL; column += LANES) {
                    Index row = word * group, place = row * columns + column, left = columns - column;
                    Floats values = from.get(place, left);
                    if (group == 2) values = in_pairs<true>(values, from.get(place + columns, row + 1 < depth ? left : 0));
                    store(to(word, panel) + (column - panel), values);
                }
    return true;
}

// Strides count words of 32 bits.
struct Strided {
    const float* words;
    Index step, row_stride = 0;  // to the next group of the depth, and to the next row
};

// sums [ROWS, COLUMNS vectors], with rows `stride` apart, become or gain left [ROWS, groups] @ right [groups, ...].
template <class Product, int ROWS, int COLUMNS>
INLINE void add_tile(Strided left, Strided right, Index groups, float* to, Index stride, bool adds) {
    Floats sums[ROWS][COLUMNS];
    UNROLLED for (auto& row : sums) UNROLLED for (auto& sum : row) sum = Floats{};
    for (Index group = 0; group < groups; group++, left.words += left.step, right.words += right.step) {
        Ints columns[COLUMNS];
        UNROLLED for (int v = 0; v < COLUMNS; v++) columns[v] = read<Ints>(right.words + v * LANES);
        UNROLLED for (int row = 0; row < ROWS; row++) {
            Ints word = (Ints)spread(read<float>(left.words + row * left.row_stride));
            UNROLLED for (int v = 0; v < COLUMNS; v++) sums[row][v] = Product::add(sums[row][v], &word, &columns[v]);
        }
    }
    UNROLLED for (int row = 0; row < ROWS; row++, to += stride)
        UNROLLED for (int v = 0; v < COLUMNS; v++)
            store(to + v * LANES, adds ? load(to + v * LANES) + sums[row][v] : sums[row][v]);
}

template <class Product, int ROWS = Product::ROWS>
__attribute__((noinline)) void add_rows(Index rows, Strided left, const float* panel, Index groups, float* to, bool adds) {
    if (rows == ROWS) add_tile<Product, ROWS, VECTORS>(left, {panel, PANEL}, groups, to, PANEL, adds);
    else if constexpr (ROWS > 1) add_rows<Product, ROWS - 1>(rows, left, panel, groups, to, adds);
}

// The left side is in rows, or for a weight's gradient, is the packed form of its own transpose.
template <class Product>
struct Multiplication {
    const float *left, *panels;
    Index rows, groups, is_left_packed;
    Finish last;

    static constexpr Index MOST_ROWS = 96, DEPTH = 256;  // of a block, which keeps its part of a panel in the cache

    void run(Index threads) const {
        Index height = is_left_packed ? 64 : MOST_ROWS;
        Index blocks = (rows + height - 1) / height, across = round_up(last.columns, PANEL) / PANEL;
        // No sum is shared between tasks, so the result does not depend on the threads.
#pragma omp parallel for schedule(guided) num_threads(threads)
        for (Index task = 0; task < blocks * across; task++) {
            Index first = task / across * height;
            run_block(first, std::min(first + height, rows), task % across * PANEL);
        }
    }

    void run_block(Index first, Index end, Index column) const {
        alignas(64) float sums[MOST_ROWS * PANEL];
        for (Index start = 0; start == 0 || start < groups; start += DEPTH) {
            Index depth = std::min(DEPTH, groups - start), count;
            const float* panel = panels + column * groups + start * PANEL;
            for (Index row = first; row < end; row += count) {
                Strided words{left + row * groups + start, 1, groups};
                count = end - row;
                if (is_left_packed) {
                    words = {left + (row / PANEL * groups + start) * PANEL + row % PANEL, PANEL, 1};
                    count = std::min(count, PANEL - row % PANEL);
                }
                count = count > 2 * Product::ROWS ? Product::ROWS : count > Product::ROWS ? count / 2 : count;
                float* tile = sums + (groups > DEPTH ? (row - first) * PANEL : 0);
                bool is_last = start + depth == groups;
                if (is_last) fetch_tile(last.y, row, count, column), fetch_tile(last.residual, row, count, column);
                add_rows<Product>(count, words, panel, depth, tile, start > 0);
                if (is_last) store_tile(tile, row, count, column);
            }
        }
    }

    // From memory, while the tile is multiplied.
    INLINE void fetch_tile(Numbers matrix, Index first, Index count, Index column) const {
        Index bytes = matrix.is_bf16 ? 2 : 4;
        for (Index row = first; matrix && row < first + count; row++)
            for (Index i = 0; i < PANEL * bytes; i += 64)
                __builtin_prefetch(static_cast<char*>(matrix.data) + (row * last.columns + column) * bytes + i, 1);
    }

    INLINE void store_tile(const float* tile, Index first, Index count, Index column) const {
        const Finish finish = last;  // a copy, which the compiler knows that no store can change
        for (Index row = first; row < first + count; row++, tile += PANEL)
            along(std::min<Index>(PANEL, finish.columns - column), [&](Index i, auto left) {
                finish(load(tile + i), row, column + i, left);
            });
    }
};

EXPORTED multiply(
    Numbers left, Index rows, Index groups, Index is_left_packed, Numbers panels, const Finish* last, Index threads
) {
    auto run = [&](auto product) {
        Multiplication<decltype(product)>{left.floats(), panels.floats(), rows, groups, is_left_packed, *last}.run(threads);
    };
#ifdef __AVX512F__
    if (panels.is_bf16) return run(HalfProduct{}), true;
#endif
    return run(FloatProduct{}), true;
}
