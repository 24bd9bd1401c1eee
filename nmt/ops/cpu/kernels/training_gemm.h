// The products of training, forward and backward, in fp32 or bf16. Weights change with every update, so packing is a
// kernel too. Panels are laid out as in gemm.h.
#pragma once

#include "epilogue.h"
#include "gemm.h"
#ifdef __AMX_BF16__
#include "amx_gemm.h"
#endif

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
                for (Index i = 0; i < LANES && first + i < groups; i++) store(to(first + i, column), square[i]);
            }
        return true;
    }
#pragma omp parallel for schedule(static) num_threads(threads) firstprivate(from, to)
    for (Index part = 0; part < 4 * slabs; part++)  // a few rows at a time, so that both sides are read in long runs
        for (Index panel = 0; panel < width; panel += PANEL)
            for (Index word = part * (LANES / 4); word < std::min((part + 1) * (LANES / 4), groups); word++)
                UNROLLED for (Index column = panel; column < panel + PANEL; column += LANES) {
                    Index row = word * group, place = row * columns + column, left = columns - column;
                    Index below = row + 1 < depth ? left : 0;
                    Floats values = from.get(place, left);
                    from.fetch(place + LANES / 4 * group * columns + (group == 2 && column & LANES ? columns : 0));
                    if (group == 2) values = in_pairs<true>(values, from.get(place + columns, below));
                    float* packed = to(word, panel) + (column - panel);
                    store(packed, values), Numbers{packed, false}.fetch(LANES / 4 * PANEL);
                }
    return true;
}

// Strides count words of 32 bits.
struct Strided {
    const float* words;
    Index step, row_stride = 0;  // to the next group of the depth, and to the next row
};

// Memory that is needed soon. A loop that is busy multiplying fetches it, `step` bytes in each turn. It may lie past
// the end of a tensor, which does no harm.
struct Ahead {
    uintptr_t address = 0;
    Index step = 0;

    INLINE void fetch() { __builtin_prefetch(reinterpret_cast<const char*>(address), 0, 2), address += step; }
};

// sums [ROWS, COLUMNS vectors], with rows `stride` apart, become or gain left [ROWS, groups] @ right [groups, ...].
template <class Product, int ROWS, int COLUMNS, class... Aheads>
INLINE void add_tile(Strided left, Strided right, Index groups, float* to, Index stride, bool adds, Aheads... ahead) {
    Floats sums[ROWS][COLUMNS];
    UNROLLED for (auto& row : sums) UNROLLED for (auto& sum : row) sum = Floats{};
    for (Index group = 0; group < groups; group++, left.words += left.step, right.words += right.step) {
        (ahead.fetch(), ...);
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

struct Tile {
    Strided left;
    const float* panel;
    Index groups;
    float* sums;
    bool adds;
    Ahead next_left, next_panel;
};

template <class Product, int ROWS = Product::ROWS>
__attribute__((noinline)) void add_rows(Index rows, const Tile& tile) {
    auto& [left, panel, groups, sums, adds, next_left, next_panel] = tile;
    if (rows == ROWS)
        add_tile<Product, ROWS, VECTORS>(left, {panel, PANEL}, groups, sums, PANEL, adds, next_left, next_panel);
    else if constexpr (ROWS > 1) add_rows<Product, ROWS - 1>(rows, tile);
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
        Tasks tasks(blocks * across);
#pragma omp parallel num_threads(threads)
        tasks.share([&](Index task) {
            Index first = task / across * height;
            run_block(first, std::min(first + height, rows), task % across * PANEL);
        });
    }

    void run_block(Index first, Index end, Index column) const {
        alignas(64) float sums[MOST_ROWS * PANEL];
        Index panel_step = std::min<Index>(4 * PANEL * Product::ROWS / (end - first) + 1, 64);  // over all the tiles
        for (Index start = 0; start == 0 || start < groups; start += DEPTH) {
            Index depth = std::min(DEPTH, groups - start), count;
            const float* panel = panels + column * groups + start * PANEL;
            Tile tile{{}, panel, depth, sums, start > 0, {}, {uintptr_t(panel + depth * PANEL), panel_step}};
            for (Index row = first; row < end; row += count, tile.next_panel.address += depth * panel_step) {
                count = std::min(end - row, is_left_packed ? PANEL - row % PANEL : MOST_ROWS);
                count = count > 2 * Product::ROWS ? Product::ROWS : count > Product::ROWS ? count / 2 : count;
                aim(tile, row, count, start);
                bool is_last = start + depth == groups;
                if (is_last) last.fetch_tile(row, count, column);
                add_rows<Product>(count, tile);
                if (is_last) last.store_tile(tile.sums, row, count, column);
                if (groups > DEPTH) tile.sums += count * PANEL;
            }
        }
    }

    // At these rows of the left side, and ahead at as much of the next block.
    INLINE void aim(Tile& tile, Index row, Index count, Index start) const {
        if (is_left_packed) {
            const float* block = left + (row / PANEL * groups + start) * PANEL;
            tile.left = {block + row % PANEL, PANEL, 1};
            tile.next_left = {uintptr_t(block) + 4 * tile.groups * (PANEL + row % PANEL), 4 * count};
        } else {
            tile.left = {left + row * groups + start, 1, groups};
            Index lead = groups > 2 * DEPTH ? 0 : (row + MOST_ROWS) * groups + start * count;
            tile.next_left = {uintptr_t(left) + 4 * lead, lead ? 4 * count : 0};
        }
    }
};

EXPORTED multiply(
    Numbers left, Index rows, Index groups, Index is_left_packed, Numbers panels, const Finish* last, Index threads
) {
    auto run = [&](auto product) {
        Multiplication<decltype(product)> whole{left.floats(), panels.floats(), rows, groups, is_left_packed, *last};
        whole.run(threads);
    };
#ifdef __AMX_BF16__
    TileMultiplication tiled{left.floats(), panels.floats(), rows, groups, is_left_packed, *last};
    if (panels.is_bf16) return tiled.run(threads);
#elif defined(__AVX512F__)
    if (panels.is_bf16) return run(HalfProduct{}), true;
#endif
    return run(FloatProduct{}), true;
}
