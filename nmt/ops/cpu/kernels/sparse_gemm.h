// An fp32 GEMM whose left operand is about half zeros, like a ReLU's output and the gradient at its input. That covers
// four of the six GEMMs of a feed-forward block in training. In bf16 the dense GEMM is faster.
//
// Each nonzero of a row selects a row of the right operand to add. That takes a load for every multiplication, so the
// right operand is processed in blocks that fit in L1.
#pragma once

#include <array>

#include "training_gemm.h"

// For each 8-bit mask, the indices of its set bits.
inline const auto LANES_OF_MASK = [] {
    std::array<std::array<uint8_t, 8>, 256> table{};
    for (int mask = 0; mask < 256; mask++)
        for (int lane = 0, count = 0; lane < 8; lane++)
            if (mask >> lane & 1) table[mask][count++] = lane;
    return table;
}();

struct SparseGemm {
    Tensor left, right;
    Index rows, depth, is_left_transposed;
    Epilogue epilogue;

    static constexpr int SUMS = 8, STRIP = SUMS * LANES;  // vectors in registers, and the columns that they hold
    static constexpr Index DEPTH = 24 * 1024 / sizeof(float) / STRIP;  // of a block
    static constexpr Index MAX_ROWS = 128, MAX_COLUMNS = 256, STRIPS = MAX_COLUMNS / STRIP;  // of a task

    struct Task {
        Index row, height, column, width;
    };

    // The nonzeros of one row, within one block.
    struct Nonzeros {
        float values[DEPTH];
        uint32_t indices[DEPTH];  // of the rows that they select, as offsets in the block
        Index count;

        INLINE void find(const float* dense) {
            Index total = 0;
            UNROLLED for (int first = 0; first < DEPTH; first += 8) {
                __m256 eight = read<__m256>(dense + first);
                unsigned mask = _mm256_movemask_ps(_mm256_cmp_ps(eight, __m256{}, _CMP_NEQ_UQ));
                __m256i lanes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)&LANES_OF_MASK[mask]));
                _mm256_storeu_ps(values + total, _mm256_permutevar8x32_ps(eight, lanes));
                __v8si picked = ((__v8si)lanes + first) * STRIP;
                std::memcpy(indices + total, &picked, sizeof picked);
                total += __builtin_popcount(mask);
            }
            count = total;
        }
    };

    struct Workspace {
        alignas(64) float block[DEPTH * STRIP], sums[STRIPS][MAX_ROWS][STRIP];
        Nonzeros nonzeros[MAX_ROWS];
    };

    // Tasks share no sums, so the result does not depend on the number of threads.
    bool run(Index threads) const {
        Scratch<Workspace> workspaces(threads);
        if (!workspaces) return false;
        Index column_blocks = round_up(epilogue.columns, MAX_COLUMNS) / MAX_COLUMNS;
        Index height = std::clamp<Index>(round_up(rows * column_blocks / (4 * threads), 16), 32, MAX_ROWS);
        Index tasks = round_up(rows, height) / height * column_blocks;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
        for (Index task = 0; task < tasks; task++) {
            Index row = task / column_blocks * height, column = task % column_blocks * MAX_COLUMNS;
            Index width = std::min(MAX_COLUMNS, epilogue.columns - column);
            run_task(workspaces[omp_get_thread_num()], {row, std::min(height, rows - row), column, width});
        }
        return true;
    }

    void run_task(Workspace& workspace, const Task task) const {
        for (Index start = 0; start < depth; start += DEPTH) {
            find_nonzeros(workspace, task, start);
            for (Index strip = 0; strip < task.width; strip += STRIP) {
                copy_block(workspace, start, task.column + strip);
                for (Index i = 0; i < task.height; i++) {
                    prefetch_next(task, start, strip, i);
                    add_row(workspace.nonzeros[i], workspace.block, workspace.sums[strip / STRIP][i], start > 0);
                }
            }
        }
        const Epilogue local = epilogue;  // a local copy, so the compiler knows that no store aliases it
        for (Index i = 0; i < task.height; i++)
            for_each_vector(task.width, [&](Index at, auto count) {
                local(load(workspace.sums[at / STRIP][i] + at % STRIP), task.row + i, task.column + at, count);
            });
    }

    INLINE void prefetch(Tensor from, Index index, Index count) const {
        for (Index at = 0; at < count; at += 16) PrefetchStream{from.address(index + at)}.prefetch();
    }

    // While row i of a strip is summed, prefetches a part of both operands' next blocks.
    INLINE void prefetch_next(const Task& task, Index start, Index strip, Index i) const {
        bool is_last = strip + STRIP >= task.width;
        Index next = (start + is_last * DEPTH) * epilogue.columns + task.column + (is_last ? 0 : strip + STRIP);
        auto is_due = [=](Index line) { return line % STRIPS == strip / STRIP; };
        for (Index k = i; k < DEPTH; k += task.height) {
            prefetch(right, next + k * epilogue.columns, STRIP);
            if (is_left_transposed && is_due(k)) prefetch(left, (start + DEPTH + k) * rows + task.row, task.height);
        }
        if (!is_left_transposed && is_due(i)) prefetch(left, (task.row + i) * depth + start + DEPTH, DEPTH);
    }

    void find_nonzeros(Workspace& workspace, const Task& task, Index start) const {
        if (!is_left_transposed && start + DEPTH <= depth) {
            for (Index i = 0; i < task.height; i++)
                workspace.nonzeros[i].find(left.floats() + (task.row + i) * depth + start);
            return;
        }
        alignas(64) float dense[LANES][DEPTH];
        for (Index first = 0; first < task.height; first += LANES) {
            Index row = task.row + first, count = std::min<Index>(LANES, task.height - first);
            for (Index k = start; k < start + DEPTH; k += LANES) {
                Floats square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++)
                    square[i] = is_left_transposed ? left.get((k + i) * rows + row, k + i < depth ? count : 0)
                                                   : left.get((row + i) * depth + k, i < count ? depth - k : 0);
                if (is_left_transposed) transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) store(dense[i] + (k - start), square[i]);
            }
            for (Index i = 0; i < count; i++) workspace.nonzeros[first + i].find(dense[i]);
        }
    }

    void copy_block(Workspace& workspace, Index start, Index column) const {
        const Tensor from{right.data, false};
        for (Index k = 0, columns = epilogue.columns, end = std::min(DEPTH, depth - start); k < end; k++)
            UNROLLED for (Index at = 0, left = columns - column; at < STRIP; at += LANES)
                store(workspace.block + k * STRIP + at, from.get((start + k) * columns + column + at, left - at));
    }

    static INLINE void add_row(const Nonzeros& row, const float* block, float* to, bool accumulates) {
        Floats sums[SUMS];
        UNROLLED for (int v = 0; v < SUMS; v++) sums[v] = accumulates ? load(to + v * LANES) : Floats{};
        for (Index i = 0, count = row.count; i < count; i++) {
            const float* picked = block + row.indices[i];
            Floats value = broadcast(row.values[i]);
            UNROLLED for (int v = 0; v < SUMS; v++) sums[v] = fmadd(value, load(picked + v * LANES), sums[v]);
        }
        UNROLLED for (int v = 0; v < SUMS; v++) store(to + v * LANES, sums[v]);
    }
};

// left is [rows, depth], or its transpose, and right is [depth, columns]. The depth is at least 1.
EXPORTED sparse_gemm(
    Tensor left, Index rows, Index depth, Index is_left_transposed, Tensor right, const Epilogue* epilogue,
    Index threads
) {
    return SparseGemm{left, right, rows, depth, is_left_transposed, *epilogue}.run(threads);
}
