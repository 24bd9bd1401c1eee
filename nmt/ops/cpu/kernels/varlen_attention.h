// Attention over variable-length sentences, for training. One head of one sentence fits in L1, so it is converted to
// fp32 there, and the backward pass recomputes the attention weights. Each lane holds one query, so the softmax needs
// no reduction across lanes.
#pragma once

#include "training_gemm.h"

// A sentence's rows start at its offset. Rows past its length are padding, whose outputs are zeros.
struct Sentences {
    const Index *offsets, *lengths;
};

// It mirrors `_Call` in varlen_attention.py. Without `context_gradient`, it runs the forward pass.
struct VarlenAttention {
    Index sentences, heads, head_width, max_keys, is_causal;
    Sentences queries, keys;
    Tensor query, kv, context, context_gradient, query_gradient, kv_gradient;
    double scale;
    Dropout dropout;
    const float* table;  // null, or the distance bias: [heads, 2 * max_distance + 1]
    Index max_distance;
};

class HeadWorker {
    static constexpr int KEY_TILE = 8, ROWS = 4, COLUMNS = 2;  // tile sizes of gemm_nt, and of gemm_nn
    const VarlenAttention call;
    const Index width = call.heads * call.head_width, size = round_up(call.head_width, COLUMNS * LANES);
    const Index max_keys = round_up(call.max_keys, KEY_TILE);
    const Scratch<float> memory{(4 * max_keys + 4 * LANES) * size + 2 * max_keys * LANES};
    float* unused = memory.get();
    float *const keys = take(max_keys * size), *const values = take(max_keys * size);
    float *const key_gradients = take(max_keys * size), *const value_gradients = take(max_keys * size);
    float *const queries = take(LANES * size), *const gradients = take(LANES * size);
    float *const transposed = take(size * LANES), *const results = take(LANES * size);
    float *const weights = take(max_keys * LANES), *const d_scores = take(max_keys * LANES);  // [keys, LANES queries]
    std::pair<uintptr_t, uintptr_t> ranges[6];  // of memory still to prefetch
    int range_count = 0;

  public:
    explicit HeadWorker(const VarlenAttention& call) : call(call) {}

    bool has_memory() const { return bool(memory); }

    void run(Index sentence, Index head) {
        Index query_row = call.queries.offsets[sentence], query_count = call.queries.lengths[sentence];
        Index key_row = call.keys.offsets[sentence], key_count = call.keys.lengths[sentence];
        range_count = 0;
        if (sentence + 1 < call.sentences) plan_prefetches(sentence + 1, head);
        Index column = head * call.head_width, key_place = key_row * 2 * width + column;
        load_fp32(call.kv, key_place, 2 * width, key_count, round_up(key_count, KEY_TILE), keys);
        load_fp32(call.kv, key_place + width, 2 * width, key_count, round_up(key_count, KEY_TILE), values);
        if (call.context_gradient)
            for (float* sums : {key_gradients, value_gradients}) std::fill_n(sums, round_up(key_count, ROWS) * size, 0);
        Tensor output = call.context_gradient ? call.query_gradient : call.context;
        for (Index first = 0; first < query_count; first += LANES) {
            Index count = std::min<Index>(LANES, query_count - first), index = (query_row + first) * width + column;
            Index visible = call.is_causal ? std::min(first + count, key_count) : key_count;
            Index mask_index = ((query_row + first) * call.heads + head) * call.max_keys * LANES;
            load_fp32(call.query, index, width, count, LANES, queries);
            softmax(first, visible, head);
            if (call.context_gradient) {
                load_fp32(call.context_gradient, index, width, count, LANES, gradients);
                backward(count, visible, mask_index);
            } else {
                for (Index i = 0; call.dropout.threshold && i < visible * LANES; i += LANES)
                    store(weights + i, call.dropout(load(weights + i), mask_index + i));
                gemm_nn({weights, LANES, 1}, count, values, visible, results, false);
            }
            store_rows(results, count, output, index, width);
        }
        Index padding = call.queries.offsets[sentence + 1] - query_row - query_count;
        store_rows(nullptr, padding, output, (query_row + query_count) * width + column, width);
        if (!call.context_gradient) return;
        padding = call.keys.offsets[sentence + 1] - key_row - key_count, output = call.kv_gradient;
        for (Index part = 0; part < 2; part++, key_place += width) {
            store_rows(part ? value_gradients : key_gradients, key_count, output, key_place, 2 * width);
            store_rows(nullptr, padding, output, key_place + key_count * 2 * width, 2 * width);
        }
    }

  private:
    float* take(Index count) { return unused ? std::exchange(unused, unused + count) : nullptr; }

    // A head's rows are too far apart for the hardware prefetcher. So each head's GEMMs prefetch one contiguous part of
    // the next sentence.
    void plan_prefetches(Index sentence, Index head) {
        auto add = [&](const Sentences& side, Index row_size, Tensor tensor) {
            Index part = side.lengths[sentence] * row_size / call.heads;
            Index start = side.offsets[sentence] * row_size + head * part;
            if (tensor) ranges[range_count++] = {tensor.address(start), tensor.address(start + part)};
        };
        for (Tensor tensor : {call.context, call.query_gradient, call.query, call.context_gradient})
            add(call.queries, width, tensor);
        for (Tensor tensor : {call.kv_gradient, call.kv}) add(call.keys, 2 * width, tensor);
    }

    INLINE PrefetchStream next_prefetch(Index count) {
        if (!range_count) return {uintptr_t(keys), 0};
        auto& [start, end] = ranges[range_count - 1];
        PrefetchStream ahead{start, std::min<Index>((end - start) / std::max<Index>(count, 1) + 1, 32)};
        range_count -= (start += count * ahead.step) >= end;
        return ahead;
    }

    void load_fp32(Tensor from, Index index, Index stride, Index count, Index rows, float* to) const {
        for (Index row = 0, size = this->size, real = call.head_width; row < rows; row++)
            for (Index i = 0; i < size; i += LANES)
                store(to + row * size + i, from.get(index + row * stride + i, row < count ? real - i : 0));
    }

    void store_rows(const float* from, Index rows, Tensor to, Index index, Index stride) const {
        for (Index row = 0, size = this->size, real = call.head_width; row < rows; row++)
            for (Index i = 0; i < real; i += LANES)
                to.put(index + row * stride + i, from ? load(from + row * size + i) : Floats{}, real - i);
    }

    // to [count, LANES] = rows [count, size] @ block [LANES, size].T
    void gemm_nt(const float* rows, Index count, const float* block, float* to) {
        for (Index i = 0; i < size; i += LANES) {
            Floats square[LANES];
            UNROLLED for (int row = 0; row < LANES; row++) square[row] = load(block + row * size + i);
            transpose(square);
            UNROLLED for (int row = 0; row < LANES; row++) store(transposed + (i + row) * LANES, square[row]);
        }
        for (Index row = 0; row < count; row += KEY_TILE)
            add_tile<Fp32Dot, KEY_TILE, 1>(
                {rows + row * size, 1, size}, {transposed, LANES}, call.head_width, to + row * LANES, LANES, false,
                next_prefetch(call.head_width)
            );
    }

    // to [count, size] = left [count, depth] @ rows [depth, size], or += if `accumulates`
    __attribute__((noinline))  // otherwise its sums spill from the registers
    void gemm_nn(StridedMatrix left, Index count, const float* rows, Index depth, float* to, bool accumulates) {
        for (Index row = 0; row < count; row += ROWS, left.words += ROWS * left.row_stride)
            for (Index i = 0; i < size; i += COLUMNS * LANES)
                add_tile<Fp32Dot, ROWS, COLUMNS>(
                    left, {rows + i, size}, depth, to + row * size + i, size, accumulates, next_prefetch(depth)
                );
    }

    void softmax(Index first, Index visible, Index head) {
        gemm_nt(keys, visible, queries, weights);
        Floats max = broadcast(-INF), total{};
        for (Index key = 0; key < visible; key++) {
            Floats scores = load(weights + key * LANES) * float(call.scale);
            for (int lane = 0; call.table && lane < LANES; lane++) {
                Index distance = std::clamp(key - first - lane, -call.max_distance, call.max_distance);
                scores[lane] += call.table[head * (2 * call.max_distance + 1) + call.max_distance + distance];
            }
            if (call.is_causal) scores = lane_indices() >= int32_t(key - first) ? scores : broadcast(-INF);
            max = maximum(max, scores);
            store(weights + key * LANES, scores);
        }
        for (float* row = weights; row < weights + visible * LANES; row += LANES) {
            Floats weight = fast_exp(load(row) - max);
            total += weight;
            store(row, weight);
        }
        Floats inverse = 1 / total;
        for (float* row = weights; row < weights + visible * LANES; row += LANES) store(row, load(row) * inverse);
        std::fill(weights + visible * LANES, weights + round_up(visible, ROWS) * LANES, 0);
    }

    // Leaves the queries' gradients in `results`.
    void backward(Index count, Index visible, Index mask_index) {
        gemm_nt(values, visible, gradients, d_scores);
        Floats mean{};
        for (Index i = 0; i < visible * LANES; i += LANES) {
            Floats d_weight = call.dropout(load(d_scores + i), mask_index + i);
            mean += d_weight * load(weights + i);
            store(d_scores + i, d_weight);
        }
        for (Index i = 0; i < round_up(visible, ROWS) * LANES; i += LANES) {
            store(d_scores + i, (load(d_scores + i) - mean) * load(weights + i) * float(call.scale));
            store(weights + i, call.dropout(load(weights + i), mask_index + i));
        }
        gemm_nn({weights, 1, LANES}, visible, gradients, count, value_gradients, true);
        gemm_nn({d_scores, 1, LANES}, visible, queries, count, key_gradients, true);
        gemm_nn({d_scores, LANES, 1}, count, keys, visible, results, false);
    }
};

EXPORTED varlen_attention(const VarlenAttention* call, Index threads) {
    bool ok = true;
    TaskQueue tasks(call->sentences * call->heads);
#pragma omp parallel num_threads(threads) reduction(&& : ok)
    {
        HeadWorker worker(*call);
        ok = worker.has_memory();
        if (ok) tasks.for_each([&](Index task) { worker.run(task / call->heads, task % call->heads); });
    }
    return ok;
}
