// Products in fp32 whose left side is about half zeros, as a ReLU's output and the gradient at its input are.
//
// Each nonzero of a row picks a row of the right side to add. That takes a load for every multiplication, so the
// right side goes in blocks that fit the first cache.
#pragma once

#include <array>

#include "training_gemm.h"

// For each set of eight lanes, as bits, their numbers.
inline const auto LANES_OF_SET = [] {
    std::array<std::array<uint8_t, 8>, 256> table{};
    for (int set = 0; set < 256; set++)
        for (int lane = 0, count = 0; lane < 8; lane++)
            if (set >> lane & 1) table[set][count++] = lane;
    return table;
}();

struct SparseMultiplication {
    Numbers left, right;
    Index rows, depth, is_left_transposed;
    Finish last;

    static constexpr int SUMS = 8, STRIP = SUMS * LANES;  // vectors in registers, and the columns that they hold
    static constexpr Index DEPTH = 24 * 1024 / sizeof(float) / STRIP;  // of a block
    static constexpr Index MOST_ROWS = 128, MOST_COLUMNS = 256, STRIPS = MOST_COLUMNS / STRIP;  // of a task

    struct Task {
        Index row, height, column, width;
    };

    // Those of a row, within one block.
    struct Nonzeros {
        float values[DEPTH];
        uint32_t places[DEPTH];  // in the block, of the rows that they pick
        Index count;

        INLINE void find(const float* numbers) {
            Index found = 0;
            UNROLLED for (int first = 0; first < DEPTH; first += 8) {
                __m256 eight = read<__m256>(numbers + first);
                unsigned set = _mm256_movemask_ps(_mm256_cmp_ps(eight, __m256{}, _CMP_NEQ_UQ));
                __m256i lanes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)&LANES_OF_SET[set]));
                _mm256_storeu_ps(values + found, _mm256_permutevar8x32_ps(eight, lanes));
                __v8si picked = ((__v8si)lanes + first) * STRIP;
                std::memcpy(places + found, &picked, sizeof picked);
                found += __builtin_popcount(set);
            }
            count = found;
        }
    };

    struct Room {
        alignas(64) float block[DEPTH * STRIP], sums[STRIPS][MOST_ROWS][STRIP];
        Nonzeros nonzeros[MOST_ROWS];
    };

    // No sum is shared between tasks, so the result does not depend on the threads.
    bool run(Index threads) const {
        Scratch<Room> rooms(threads);
        if (!rooms) return false;
        Index across = round_up(last.columns, MOST_COLUMNS) / MOST_COLUMNS;
        Index height = std::clamp<Index>(round_up(rows * across / (4 * threads), 16), 32, MOST_ROWS);
        Index tasks = round_up(rows, height) / height * across;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
        for (Index task = 0; task < tasks; task++) {
            Index row = task / across * height, column = task % across * MOST_COLUMNS;
            Index width = std::min(MOST_COLUMNS, last.columns - column);
            run_task(rooms[omp_get_thread_num()], {row, std::min(height, rows - row), column, width});
        }
        return true;
    }

    void run_task(Room& room, const Task task) const {
        for (Index start = 0; start < depth; start += DEPTH) {
            find_nonzeros(room, task, start);
            for (Index strip = 0; strip < task.width; strip += STRIP) {
                copy_block(room, start, task.column + strip);
                for (Index i = 0; i < task.height; i++) {
                    fetch_ahead(task, start, strip, i);
                    add_row(room.nonzeros[i], room.block, room.sums[strip / STRIP][i], start > 0);
                }
            }
        }
        const Finish finish = last;  // a copy, which the compiler knows that no store can change
        for (Index i = 0; i < task.height; i++)
            along(task.width, [&](Index at, auto count) {
                finish(load(room.sums[at / STRIP][i] + at % STRIP), task.row + i, task.column + at, count);
            });
    }

    INLINE void fetch(Numbers from, Index place, Index count) const {
        for (Index at = 0; at < count; at += 16) Ahead{from.address(place + at)}.fetch();
    }

    // While a strip's row i is summed: a share of the next blocks of both sides.
    INLINE void fetch_ahead(const Task& task, Index start, Index strip, Index i) const {
        bool is_last = strip + STRIP >= task.width;
        Index next = (start + is_last * DEPTH) * last.columns + task.column + (is_last ? 0 : strip + STRIP);
        auto is_its_turn = [=](Index line) { return line % STRIPS == strip / STRIP; };
        for (Index k = i; k < DEPTH; k += task.height) {
            fetch(right, next + k * last.columns, STRIP);
            if (is_left_transposed && is_its_turn(k)) fetch(left, (start + DEPTH + k) * rows + task.row, task.height);
        }
        if (!is_left_transposed && is_its_turn(i)) fetch(left, (task.row + i) * depth + start + DEPTH, DEPTH);
    }

    void find_nonzeros(Room& room, const Task& task, Index start) const {
        if (!is_left_transposed && start + DEPTH <= depth) {
            for (Index i = 0; i < task.height; i++)
                room.nonzeros[i].find(left.floats() + (task.row + i) * depth + start);
            return;
        }
        alignas(64) float numbers[LANES][DEPTH];
        for (Index first = 0; first < task.height; first += LANES) {
            Index row = task.row + first, count = std::min<Index>(LANES, task.height - first);
            for (Index k = start; k < start + DEPTH; k += LANES) {
                Floats square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++)
                    square[i] = is_left_transposed ? left.get((k + i) * rows + row, k + i < depth ? count : 0)
                                                   : left.get((row + i) * depth + k, i < count ? depth - k : 0);
                if (is_left_transposed) transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) store(numbers[i] + (k - start), square[i]);
            }
            for (Index i = 0; i < count; i++) room.nonzeros[first + i].find(numbers[i]);
        }
    }

    void copy_block(Room& room, Index start, Index column) const {
        const Numbers from{right.data, false};
        for (Index k = 0, columns = last.columns, end = std::min(DEPTH, depth - start); k < end; k++)
            UNROLLED for (Index at = 0, left = columns - column; at < STRIP; at += LANES)
                store(room.block + k * STRIP + at, from.get((start + k) * columns + column + at, left - at));
    }

    static INLINE void add_row(const Nonzeros& row, const float* block, float* to, bool adds) {
        Floats sums[SUMS];
        UNROLLED for (int v = 0; v < SUMS; v++) sums[v] = adds ? load(to + v * LANES) : Floats{};
        for (Index i = 0, count = row.count; i < count; i++) {
            const float* picked = block + row.places[i];
            Floats value = spread(row.values[i]);
            UNROLLED for (int v = 0; v < SUMS; v++) sums[v] = fused(value, load(picked + v * LANES), sums[v]);
        }
        UNROLLED for (int v = 0; v < SUMS; v++) store(to + v * LANES, sums[v]);
    }
};

// left is [rows, depth], or the transpose of that, and right is [depth, columns]. The depth is at least 1.
EXPORTED multiply_sparse(
    Numbers left, Index rows, Index depth, Index is_left_transposed, Numbers right, const Finish* last, Index threads
) {
    return SparseMultiplication{left, right, rows, depth, is_left_transposed, *last}.run(threads);
}
