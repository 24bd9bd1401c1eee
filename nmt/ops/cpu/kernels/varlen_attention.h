// Attention over whole sentences, for training. One head of one sentence fits the nearest cache, so it is widened to
// fp32 there, and the backward pass works its weights out again. Queries lie along a vector's lanes, so the softmax
// needs no sums across lanes.
#pragma once

#include "training_gemm.h"

// A sentence's rows start at its offset. Those after its length are padding, and are given zeros.
struct Side {
    const Index *offsets, *lengths;
};

// Mirrored in sentence_attention.py. Without `context_gradient`, it is the forward pass.
struct SentenceAttention {
    Index sentences, heads, head_width, most_keys, is_causal;
    Side queries, keys;
    Numbers query, keys_and_values, context, context_gradient, query_gradient, keys_and_values_gradient;
    double scale;
    Dropout dropout;
    const float* table;  // null, or scores by distance: [heads, 2 * reach + 1]
    Index reach;
};

class HeadAttender {
    static constexpr int TALL = 8, ROWS = 4, COLUMNS = 2;  // the tiles of scores, and of the rest
    const SentenceAttention call;
    const Index width = call.heads * call.head_width, size = round_up(call.head_width, COLUMNS * LANES);
    const Index room = round_up(call.most_keys, TALL);
    const Scratch<float> memory{(4 * room + 4 * LANES) * size + 2 * room * LANES};
    float* unused = memory.get();
    float *const keys = take(room * size), *const values = take(room * size);
    float *const key_gradients = take(room * size), *const value_gradients = take(room * size);
    float *const queries = take(LANES * size), *const gradients = take(LANES * size);
    float *const turned = take(size * LANES), *const results = take(LANES * size);
    float *const weights = take(room * LANES), *const slopes = take(room * LANES);  // [keys, LANES queries]
    std::pair<uintptr_t, uintptr_t> runs[6];  // of memory that is yet to be fetched
    int run_count = 0;

  public:
    explicit HeadAttender(const SentenceAttention& call) : call(call) {}

    bool has_memory() const { return bool(memory); }

    void run(Index sentence, Index head) {
        Index query_row = call.queries.offsets[sentence], query_count = call.queries.lengths[sentence];
        Index key_row = call.keys.offsets[sentence], key_count = call.keys.lengths[sentence];
        run_count = 0;
        if (sentence + 1 < call.sentences) plan_fetches(sentence + 1, head);
        Index column = head * call.head_width, key_place = key_row * 2 * width + column;
        widen(call.keys_and_values, key_place, 2 * width, key_count, round_up(key_count, TALL), keys);
        widen(call.keys_and_values, key_place + width, 2 * width, key_count, round_up(key_count, TALL), values);
        if (call.context_gradient)
            for (float* sums : {key_gradients, value_gradients}) std::fill_n(sums, round_up(key_count, ROWS) * size, 0);
        Numbers output = call.context_gradient ? call.query_gradient : call.context;
        for (Index first = 0; first < query_count; first += LANES) {
            Index count = std::min<Index>(LANES, query_count - first), place = (query_row + first) * width + column;
            Index seen = call.is_causal ? std::min(first + count, key_count) : key_count;
            Index draw = ((query_row + first) * call.heads + head) * call.most_keys * LANES;
            widen(call.query, place, width, count, LANES, queries);
            softmax(first, seen, head);
            if (call.context_gradient) {
                widen(call.context_gradient, place, width, count, LANES, gradients);
                go_back(count, seen, draw);
            } else {
                for (Index i = 0; call.dropout.threshold && i < seen * LANES; i += LANES)
                    store(weights + i, call.dropout(load(weights + i), draw + i));
                mix({weights, LANES, 1}, count, values, seen, results, false);
            }
            narrow(results, count, output, place, width);
        }
        Index padding = call.queries.offsets[sentence + 1] - query_row - query_count;
        narrow(nullptr, padding, output, (query_row + query_count) * width + column, width);
        if (!call.context_gradient) return;
        padding = call.keys.offsets[sentence + 1] - key_row - key_count, output = call.keys_and_values_gradient;
        for (Index part = 0; part < 2; part++, key_place += width) {
            narrow(part ? value_gradients : key_gradients, key_count, output, key_place, 2 * width);
            narrow(nullptr, padding, output, key_place + key_count * 2 * width, 2 * width);
        }
    }

  private:
    float* take(Index count) { return unused ? std::exchange(unused, unused + count) : nullptr; }

    // A head's numbers lie too far apart for the processor to foresee them. So each head's products fetch a part of the
    // next sentence, taken as one run.
    void plan_fetches(Index sentence, Index head) {
        auto add = [&](const Side& side, Index row_size, Numbers tensor) {
            Index part = side.lengths[sentence] * row_size / call.heads;
            Index start = side.offsets[sentence] * row_size + head * part;
            if (tensor) runs[run_count++] = {tensor.address(start), tensor.address(start + part)};
        };
        for (Numbers tensor : {call.context, call.query_gradient, call.query, call.context_gradient})
            add(call.queries, width, tensor);
        for (Numbers tensor : {call.keys_and_values_gradient, call.keys_and_values}) add(call.keys, 2 * width, tensor);
    }

    INLINE Ahead next_lines(Index count) {
        if (!run_count) return {uintptr_t(keys), 0};
        auto& [start, end] = runs[run_count - 1];
        Ahead ahead{start, std::min<Index>((end - start) / std::max<Index>(count, 1) + 1, 32)};
        run_count -= (start += count * ahead.step) >= end;
        return ahead;
    }

    void widen(Numbers from, Index place, Index stride, Index count, Index rows, float* to) const {
        for (Index row = 0, size = this->size, real = call.head_width; row < rows; row++)
            for (Index i = 0; i < size; i += LANES)
                store(to + row * size + i, from.get(place + row * stride + i, row < count ? real - i : 0));
    }

    void narrow(const float* from, Index rows, Numbers to, Index place, Index stride) const {
        for (Index row = 0, size = this->size, real = call.head_width; row < rows; row++)
            for (Index i = 0; i < real; i += LANES)
                to.put(place + row * stride + i, from ? load(from + row * size + i) : Floats{}, real - i);
    }

    // to [count, LANES] = rows [count, size] @ block [LANES, size].T
    void compare(const float* rows, Index count, const float* block, float* to) {
        for (Index i = 0; i < size; i += LANES) {
            Floats square[LANES];
            UNROLLED for (int row = 0; row < LANES; row++) square[row] = load(block + row * size + i);
            transpose(square);
            UNROLLED for (int row = 0; row < LANES; row++) store(turned + (i + row) * LANES, square[row]);
        }
        for (Index row = 0; row < count; row += TALL)
            add_tile<FloatProduct, TALL, 1>(
                {rows + row * size, 1, size}, {turned, LANES}, call.head_width, to + row * LANES, LANES, false,
                next_lines(call.head_width)
            );
    }

    // to [count, size] becomes, or gains, shares [count, depth] @ rows [depth, size]
    __attribute__((noinline))  // or its sums leave the registers
    void mix(Strided shares, Index count, const float* rows, Index depth, float* to, bool adds) {
        for (Index row = 0; row < count; row += ROWS, shares.words += ROWS * shares.row_stride)
            for (Index i = 0; i < size; i += COLUMNS * LANES)
                add_tile<FloatProduct, ROWS, COLUMNS>(
                    shares, {rows + i, size}, depth, to + row * size + i, size, adds, next_lines(depth)
                );
    }

    void softmax(Index first, Index seen, Index head) {
        compare(keys, seen, queries, weights);
        Floats highest = spread(-INF), total{};
        for (Index key = 0; key < seen; key++) {
            Floats scores = load(weights + key * LANES) * float(call.scale);
            for (int lane = 0; call.table && lane < LANES; lane++) {
                Index distance = std::clamp(key - first - lane, -call.reach, call.reach);
                scores[lane] += call.table[head * (2 * call.reach + 1) + call.reach + distance];
            }
            if (call.is_causal) scores = lane_numbers() >= int32_t(key - first) ? scores : spread(-INF);
            highest = maximum(highest, scores);
            store(weights + key * LANES, scores);
        }
        for (float* row = weights; row < weights + seen * LANES; row += LANES) {
            Floats weight = exponential(load(row) - highest);
            total += weight;
            store(row, weight);
        }
        Floats share = 1 / total;
        for (float* row = weights; row < weights + seen * LANES; row += LANES) store(row, load(row) * share);
        std::fill(weights + seen * LANES, weights + round_up(seen, ROWS) * LANES, 0);
    }

    // Leaves the queries' gradients in `results`.
    void go_back(Index count, Index seen, Index draw) {
        compare(values, seen, gradients, slopes);
        Floats mean{};
        for (Index i = 0; i < seen * LANES; i += LANES) {
            Floats slope = call.dropout(load(slopes + i), draw + i);
            mean += slope * load(weights + i);
            store(slopes + i, slope);
        }
        for (Index i = 0; i < round_up(seen, ROWS) * LANES; i += LANES) {
            store(slopes + i, (load(slopes + i) - mean) * load(weights + i) * float(call.scale));
            store(weights + i, call.dropout(load(weights + i), draw + i));
        }
        mix({weights, 1, LANES}, seen, gradients, count, value_gradients, true);
        mix({slopes, 1, LANES}, seen, queries, count, key_gradients, true);
        mix({slopes, LANES, 1}, count, keys, seen, results, false);
    }
};

EXPORTED attend_sentences(const SentenceAttention* call, Index threads) {
    bool had_memory = true;
    Tasks tasks(call->sentences * call->heads);
#pragma omp parallel num_threads(threads) reduction(&& : had_memory)
    {
        HeadAttender attender(*call);
        had_memory = attender.has_memory();
        if (had_memory) tasks.share([&](Index task) { attender.run(task / call->heads, task % call->heads); });
    }
    return had_memory;
}
