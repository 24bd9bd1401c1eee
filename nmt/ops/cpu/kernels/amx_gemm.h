// The products of training in bf16, on AMX's eight tile registers. They take what `Multiplication` in training_gemm.h takes,
// since sixteen groups by sixteen columns of a panel are already a tile.
#pragma once

#include "epilogue.h"

struct TileMultiplication {
    const float *left, *panels;
    Index rows, groups, is_left_packed;
    Finish last;

    static constexpr Index SIDE = 16, STRIP = 2 * SIDE;  // a strip of the left side stays in the nearest cache
    static constexpr Index MOST_ROWS = 256, MOST_COLUMNS = 256, DEPTH = 256;  // of a block
    using Square = Floats[SIDE];

    struct Room {
        Square strip[DEPTH / SIDE][2];
        float sums[MOST_ROWS * MOST_COLUMNS];
    };

    struct alignas(64) Shapes {
        uint8_t palette = 1, unused[15] = {};
        uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
        uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };

    bool run(Index threads) const {
        Scratch<Room> rooms(threads);
        if (!rooms) return false;
        // A shallow product keeps no sums, so its blocks can be wider. Blocks then shrink until all threads have some.
        Index height = MOST_ROWS, width = groups > DEPTH ? MOST_COLUMNS : 4 * MOST_COLUMNS;
        auto down = [&] { return (rows + height - 1) / height; };
        auto across = [&] { return (last.columns + width - 1) / width; };
        while (down() * across() < 2 * threads && width > PANEL)
            if (std::min(height, rows) >= width) height /= 2;
            else width /= 2;
        Tasks tasks(down() * across());
#pragma omp parallel num_threads(threads)
        {
            static constexpr Shapes shapes;
            _tile_loadconfig(&shapes);
            tasks.share([&](Index task) {
                Index row = task % down() * height, column = task / down() * width;
                Index end_row = std::min(row + height, rows), end_column = std::min(column + width, last.columns);
                run_block(rooms[omp_get_thread_num()], row, end_row, column, end_column);
            });
            _tile_release();
        }
        return true;
    }

    void run_block(Room& room, Index first_row, Index end_row, Index first_column, Index end_column) const {
        auto& strip = room.strip;
        for (Index start = 0; start == 0 || start < groups; start += DEPTH) {
            Index depth = std::min(DEPTH, groups - start);
            float* sums = room.sums;
            for (Index row = first_row; row < end_row; row += STRIP) {
                for (Index group = 0; group < depth; group += SIDE)
                    for (int half = 0; half < 2; half++)
                        lay_out(strip[group / SIDE][half], row + half * SIDE, start + group);
                for (Index column = first_column; column < end_column; column += PANEL) {
                    Index count = std::min(STRIP, end_row - row);
                    bool is_last = start + depth == groups;
                    if (is_last) last.fetch_tile(row, count, column);
                    for (Index i = 0; i < PANEL; i += STRIP)
                        add_tiles(strip, panels + column * groups + start * PANEL + i, depth, sums + i, start > 0);
                    if (is_last) last.store_tile(sums, row, count, column);
                    if (groups > DEPTH) sums += STRIP * PANEL;
                }
            }
        }
    }

    // Sixteen rows by sixteen groups of the left side, with zeros past its ends.
    INLINE void lay_out(Square& to, Index row, Index group) const {
        Square square;
        if (is_left_packed) {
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

    // sums [STRIP, STRIP] become or gain strip @ right. In both `sums` and `right`, rows are PANEL apart.
    static INLINE void add_tiles(Square (*strip)[2], const float* right, Index depth, float* sums, bool adds) {
        constexpr Index STRIDE = 4 * PANEL;
        float* lower = sums + SIDE * PANEL;
        alignas(64) float ragged[SIDE * PANEL];
        if (Index whole = depth / SIDE * SIDE; whole < depth)
            for (Index i = 0; i < SIDE; i++)
                for (Index j = 0; j < STRIP; j += SIDE)
                    store(ragged + i * PANEL + j, whole + i < depth ? load(right + (whole + i) * PANEL + j) : Floats{});
        asm volatile("" : : "r"(strip), "r"(sums), "r"(ragged) : "memory");  // GCC cannot see what a tile's load reads
        if (adds) {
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
            const float* from = group + SIDE <= depth ? right + group * PANEL : ragged;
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
