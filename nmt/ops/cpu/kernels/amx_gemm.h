// The training GEMM in bf16, on AMX's eight tile registers. It takes the same operands as `Gemm` in training_gemm.h,
// because sixteen groups by sixteen columns of a panel are already an AMX tile.
#pragma once

#include "epilogue.h"

struct AmxGemm {
    const float *left, *panels;
    Index rows, groups, is_left_prepacked;
    Epilogue epilogue;

    static constexpr Index SIDE = 16, STRIP = 2 * SIDE;  // a strip of the left operand stays in L1
    static constexpr Index MAX_ROWS = 256, MAX_COLUMNS = 256, DEPTH = 256;  // of a block
    using Square = Floats[SIDE];

    struct Workspace {
        Square strip[DEPTH / SIDE][2];
        float sums[MAX_ROWS * MAX_COLUMNS];
    };

    struct alignas(64) TileConfig {
        uint8_t palette = 1, unused[15] = {};
        uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
        uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };

    bool run(Index threads) const {
        Scratch<Workspace> workspaces(threads);
        if (!workspaces) return false;
        // With a small depth there are no partial sums, so blocks can be wider. They shrink until all threads have
        // work.
        Index height = MAX_ROWS, width = groups > DEPTH ? MAX_COLUMNS : 4 * MAX_COLUMNS;
        auto row_blocks = [&] { return (rows + height - 1) / height; };
        auto column_blocks = [&] { return (epilogue.columns + width - 1) / width; };
        while (row_blocks() * column_blocks() < 2 * threads && width > PANEL)
            if (std::min(height, rows) >= width) height /= 2;
            else width /= 2;
        TaskQueue tasks(row_blocks() * column_blocks());
#pragma omp parallel num_threads(threads)
        {
            static constexpr TileConfig config;
            _tile_loadconfig(&config);
            tasks.for_each([&](Index task) {
                Index row = task % row_blocks() * height, column = task / row_blocks() * width;
                Index end_row = std::min(row + height, rows), end_column = std::min(column + width, epilogue.columns);
                run_block(workspaces[omp_get_thread_num()], row, end_row, column, end_column);
            });
            _tile_release();
        }
        return true;
    }

    void run_block(Workspace& workspace, Index first_row, Index end_row, Index first_column, Index end_column) const {
        auto& strip = workspace.strip;
        for (Index start = 0; start == 0 || start < groups; start += DEPTH) {
            Index depth = std::min(DEPTH, groups - start);
            float* sums = workspace.sums;
            for (Index row = first_row; row < end_row; row += STRIP) {
                for (Index group = 0; group < depth; group += SIDE)
                    for (int half = 0; half < 2; half++)
                        load_square(strip[group / SIDE][half], row + half * SIDE, start + group);
                for (Index column = first_column; column < end_column; column += PANEL) {
                    Index count = std::min(STRIP, end_row - row);
                    bool is_last = start + depth == groups;
                    if (is_last) epilogue.prefetch_tile(row, count, column);
                    for (Index i = 0; i < PANEL; i += STRIP)
                        add_tiles(strip, panels + column * groups + start * PANEL + i, depth, sums + i, start > 0);
                    if (is_last) epilogue.store_tile(sums, row, count, column);
                    if (groups > DEPTH) sums += STRIP * PANEL;
                }
            }
        }
    }

    // Loads sixteen rows by sixteen groups of the left operand, padded with zeros.
    INLINE void load_square(Square& to, Index row, Index group) const {
        Square square;
        if (is_left_prepacked) {
            const float* from = left + (row / PANEL * groups + group) * PANEL + row % PANEL;
            UNROLLED for (Index i = 0; i < SIDE; i++)
                square[i] = group + i < groups ? load(from + i * PANEL) : Floats{};
            transpose(square);
        } else {
            __mmask16 present = (1 << std::min(SIDE, groups - group)) - 1;
            UNROLLED for (Index i = 0; i < SIDE; i++)
                square[i] = _mm512_maskz_loadu_ps(row + i < rows ? present : 0, left + (row + i) * groups + group);
        }
        UNROLLED for (Index i = 0; i < SIDE; i++) to[i] = square[i];
    }

    // sums [STRIP, STRIP] = strip @ right, or += if `accumulates`. The row stride of `sums` and `right` is PANEL.
    static INLINE void add_tiles(Square (*strip)[2], const float* right, Index depth, float* sums, bool accumulates) {
        constexpr Index STRIDE = 4 * PANEL;
        float* lower = sums + SIDE * PANEL;
        alignas(64) float tail[SIDE * PANEL];
        if (Index full = depth / SIDE * SIDE; full < depth)
            for (Index i = 0; i < SIDE; i++)
                for (Index j = 0; j < STRIP; j += SIDE)
                    store(tail + i * PANEL + j, full + i < depth ? load(right + (full + i) * PANEL + j) : Floats{});
        asm volatile("" : : "r"(strip), "r"(sums), "r"(tail) : "memory");  // GCC cannot see what a tile's load reads
        if (accumulates) {
            _tile_loadd(0, sums, STRIDE);
            _tile_loadd(1, sums + SIDE, STRIDE);
            _tile_loadd(2, lower, STRIDE);
            _tile_loadd(3, lower + SIDE, STRIDE);
        } else {
            _tile_zero(0);
            _tile_zero(1);
            _tile_zero(2);
            _tile_zero(3);
        }
        for (Index group = 0; group < depth; group += SIDE, strip++) {
            const float* from = group + SIDE <= depth ? right + group * PANEL : tail;
            _tile_loadd(4, (*strip)[0], 64);
            _tile_stream_loadd(6, from, STRIDE);
            _tile_dpbf16ps(0, 4, 6);
            _tile_stream_loadd(7, from + SIDE, STRIDE);
            _tile_dpbf16ps(1, 4, 7);
            _tile_loadd(5, (*strip)[1], 64);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        _tile_stored(0, sums, STRIDE);
        _tile_stored(1, sums + SIDE, STRIDE);
        _tile_stored(2, lower, STRIDE);
        _tile_stored(3, lower + SIDE, STRIDE);
    }
};
