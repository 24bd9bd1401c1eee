// The GEMMs of training, forward and backward, in fp32 or bf16. Weights change with every update, so prepacking is a
// kernel too. gemm.h describes the panels.
#pragma once

#include "epilogue.h"
#include "gemm.h"
#ifdef __AMX_BF16__
#include "amx_gemm.h"
#endif

// Lane i of the result is two bf16 values: lane i of a and of b, or if not interleaved, lanes 2i and 2i + 1 of a ++ b.
template <bool IS_INTERLEAVED>
INLINE Floats to_bf16_pairs(Floats a, Floats b) {
#ifdef __AVX512F__
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(a) : "v"(a), "v"(b));
    Ints order = lane_indices() * 0x10001 + (LANES << 16);
    if (IS_INTERLEAVED) return (Floats)_mm512_permutexvar_epi16((Register)order, (Register)a);
#endif
    return a;
}

// Prepacks a matrix [depth, columns]. If `is_transposed`, it is stored as [columns, depth].
EXPORTED prepack(Tensor from, Index depth, Index columns, Index is_transposed, Tensor panels, Index threads) {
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
                    Index index = (column + i) * depth + first * group;
                    Index left = column + i < columns ? depth - first * group : 0;
                    square[i] = from.get(index, left);
                    if (group == 2) square[i] = to_bf16_pairs<false>(square[i], from.get(index + LANES, left - LANES));
                }
                transpose(square);
                for (Index i = 0; i < LANES && first + i < groups; i++) store(to(first + i, column), square[i]);
            }
        return true;
    }
#pragma omp parallel for schedule(static) num_threads(threads) firstprivate(from, to)
    for (Index part = 0; part < 4 * slabs; part++)  // a few rows at a time, for long runs on both sides
        for (Index panel = 0; panel < width; panel += PANEL)
            for (Index word = part * (LANES / 4); word < std::min((part + 1) * (LANES / 4), groups); word++)
                UNROLLED for (Index column = panel; column < panel + PANEL; column += LANES) {
                    Index row = word * group, index = row * columns + column, left = columns - column;
                    Index below = row + 1 < depth ? left : 0;
                    Floats values = from.get(index, left);
                    from.prefetch(index + LANES / 4 * group * columns + (group == 2 && column & LANES ? columns : 0));
                    if (group == 2) values = to_bf16_pairs<true>(values, from.get(index + columns, below));
                    float* target = to(word, panel) + (column - panel);
                    store(target, values), Tensor{target, false}.prefetch(LANES / 4 * PANEL);
                }
    return true;
}

// Strides are in 32-bit words.
struct StridedMatrix {
    const float* words;
    Index step, row_stride = 0;  // to the next group of the depth, and to the next row
};

// A compute loop prefetches `step` bytes in each iteration. Running past the end of a tensor is harmless.
struct PrefetchStream {
    uintptr_t address = 0;
    Index step = 0;

    INLINE void prefetch() { __builtin_prefetch(reinterpret_cast<const char*>(address), 0, 2), address += step; }
};

// to [ROWS, COLUMNS vectors] = left [ROWS, groups] @ right [groups, ...], or += if `accumulates`.
template <class Dot, int ROWS, int COLUMNS, class... Streams>
INLINE void add_tile(
    StridedMatrix left, StridedMatrix right, Index groups, float* to, Index stride, bool accumulates, Streams... ahead
) {
    Floats sums[ROWS][COLUMNS];
    UNROLLED for (auto& row : sums) UNROLLED for (auto& sum : row) sum = Floats{};
    for (Index group = 0; group < groups; group++, left.words += left.step, right.words += right.step) {
        (ahead.prefetch(), ...);
        Ints columns[COLUMNS];
        UNROLLED for (int v = 0; v < COLUMNS; v++) columns[v] = read<Ints>(right.words + v * LANES);
        UNROLLED for (int row = 0; row < ROWS; row++) {
            Ints word = (Ints)broadcast(read<float>(left.words + row * left.row_stride));
            UNROLLED for (int v = 0; v < COLUMNS; v++) sums[row][v] = Dot::add(sums[row][v], &word, &columns[v]);
        }
    }
    UNROLLED for (int row = 0; row < ROWS; row++, to += stride)
        UNROLLED for (int v = 0; v < COLUMNS; v++)
            store(to + v * LANES, accumulates ? load(to + v * LANES) + sums[row][v] : sums[row][v]);
}

struct Tile {
    StridedMatrix left;
    const float* panel;
    Index groups;
    float* sums;
    bool accumulates;
    PrefetchStream next_left, next_panel;
};

template <class Dot, int ROWS = Dot::ROWS>
__attribute__((noinline)) void add_rows(Index rows, const Tile& tile) {
    auto& [left, panel, groups, sums, accumulates, next_left, next_panel] = tile;
    if (rows == ROWS)
        add_tile<Dot, ROWS, VECTORS>(left, {panel, PANEL}, groups, sums, PANEL, accumulates, next_left, next_panel);
    else if constexpr (ROWS > 1) add_rows<Dot, ROWS - 1>(rows, tile);
}

// The left operand is row-major or, for a weight gradient, the prepacked form of its transpose.
template <class Dot>
struct Gemm {
    const float *left, *panels;
    Index rows, groups, is_left_prepacked;
    Epilogue epilogue;

    static constexpr Index MAX_ROWS = 96, DEPTH = 256;  // of a block, which keeps its part of a panel in the cache

    void run(Index threads) const {
        Index height = is_left_prepacked ? 64 : MAX_ROWS;
        Index blocks = (rows + height - 1) / height, panel_count = round_up(epilogue.columns, PANEL) / PANEL;
        // Tasks share no sums, so the result does not depend on the number of threads.
        TaskQueue tasks(blocks * panel_count);
#pragma omp parallel num_threads(threads)
        tasks.for_each([&](Index task) {
            Index first = task / panel_count * height;
            run_block(first, std::min(first + height, rows), task % panel_count * PANEL);
        });
    }

    void run_block(Index first, Index end, Index column) const {
        alignas(64) float sums[MAX_ROWS * PANEL];
        Index panel_step = std::min<Index>(4 * PANEL * Dot::ROWS / (end - first) + 1, 64);  // over all the tiles
        for (Index start = 0; start == 0 || start < groups; start += DEPTH) {
            Index depth = std::min(DEPTH, groups - start), count;
            const float* panel = panels + column * groups + start * PANEL;
            Tile tile{{}, panel, depth, sums, start > 0, {}, {uintptr_t(panel + depth * PANEL), panel_step}};
            for (Index row = first; row < end; row += count, tile.next_panel.address += depth * panel_step) {
                count = std::min(end - row, is_left_prepacked ? PANEL - row % PANEL : MAX_ROWS);
                count = count > 2 * Dot::ROWS ? Dot::ROWS : count > Dot::ROWS ? count / 2 : count;
                point_at(tile, row, count, start);
                bool is_last = start + depth == groups;
                if (is_last) epilogue.prefetch_tile(row, count, column);
                add_rows<Dot>(count, tile);
                if (is_last) epilogue.store_tile(tile.sums, row, count, column);
                if (groups > DEPTH) tile.sums += count * PANEL;
            }
        }
    }

    // Points the tile at these rows of the left operand, and its prefetch at as much of the next block.
    INLINE void point_at(Tile& tile, Index row, Index count, Index start) const {
        if (is_left_prepacked) {
            const float* block = left + (row / PANEL * groups + start) * PANEL;
            tile.left = {block + row % PANEL, PANEL, 1};
            tile.next_left = {uintptr_t(block) + 4 * tile.groups * (PANEL + row % PANEL), 4 * count};
        } else {
            tile.left = {left + row * groups + start, 1, groups};
            Index offset = groups > 2 * DEPTH ? 0 : (row + MAX_ROWS) * groups + start * count;
            tile.next_left = {uintptr_t(left) + 4 * offset, offset ? 4 * count : 0};
        }
    }
};

EXPORTED gemm(
    Tensor left, Index rows, Index groups, Index is_left_prepacked, Tensor panels, const Epilogue* epilogue,
    Index threads
) {
    auto run = [&](auto dot) {
        Gemm<decltype(dot)> call{left.floats(), panels.floats(), rows, groups, is_left_prepacked, *epilogue};
        call.run(threads);
    };
#ifdef __AMX_BF16__
    AmxGemm tiled{left.floats(), panels.floats(), rows, groups, is_left_prepacked, *epilogue};
    if (panels.is_bf16) return tiled.run(threads);
#elif defined(__AVX512F__)
    if (panels.is_bf16) return run(Bf16Dot{}), true;
#endif
    return run(Fp32Dot{}), true;
}
