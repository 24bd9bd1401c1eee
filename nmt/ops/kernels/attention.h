// Attention for one query at a time. It reads only the keys that the query may see, where they lie, so neither padding
// nor other beams' slots cost time or change a bit of the result.
#pragma once

#include <omp.h>

#include "vector.h"

// Strides count elements, and are 0 where a tensor is broadcast. Mirrored in attention.py.
struct Attention {
    Index sentences, queries, keys, heads, head_width;  // head_width is a multiple of LANES
    const float* query;
    const void* keys_and_values;
    const bool* visible;
    float* context;
    Index is_bf16, sentence_stride, visible_sentence_stride, visible_query_stride;
    double scale;
    const float* table;      // null, or scores by distance: [heads, 2 * reach + 1]
    const Index* positions;  // the queries'
    Index reach, positions_stride, keys_per_position;
};

template <class Number>
struct Query {
    const Attention& call;
    Index sentence, index;
    Index* seen;    // the visible keys, and the last one again up to a whole vector
    float* scores;  // [heads, padded]
    Index count = 0, padded = 0;
    Index width = call.heads * call.head_width, place = (sentence * call.queries + index) * width;
    const Number* keys = static_cast<const Number*>(call.keys_and_values) + sentence * call.sentence_stride;

    void attend() {
        find_keys();
        if (!count) return (void)std::fill_n(call.context + place, width, 0.f);
        if (call.head_width == 64) score(std::integral_constant<Index, 64>{});
        else score(call.head_width);
        if (call.table) add_distances();
        for (Index head = 0; head < call.heads; head++) {
            float *weights = scores + head * padded, share = 1 / exponentiate(weights);
            Index column = head * call.head_width, end = column + call.head_width;
            for (; column + 4 * LANES <= end; column += 4 * LANES) mix<4>(weights, share, column);
            for (; column + 2 * LANES <= end; column += 2 * LANES) mix<2>(weights, share, column);
            if (column < end) mix<1>(weights, share, column);
        }
    }

    void find_keys() {
        const bool* visible = call.visible + sentence * call.visible_sentence_stride + index * call.visible_query_stride;
        Index found = 0;
        for (Index key = 0, end = call.keys; key < end; key++) seen[found] = key, found += visible[key];
        count = found, padded = round_up(found, LANES);
        if (count) std::fill(seen + count, seen + padded, seen[count - 1]);
    }

    template <class Width>
    void score(Width head_width) {
        for (Index first = 0; first < count; first += LANES)
            for (Index head = 0; head < call.heads; head++) {
                const float* query = call.query + place + head * head_width;
                Floats products[LANES];
                UNROLLED for (int lane = 0; lane < LANES; lane++) {
                    const Number* key = keys + seen[first + lane] * 2 * width + head * head_width;
                    for (Index i = 0; i < head_width; i += 64 / sizeof(Number)) __builtin_prefetch(key + width + i, 0, 2);
                    products[lane] = load(query) * load(key);
                    for (Index i = LANES; i < head_width; i += LANES) products[lane] += load(query + i) * load(key + i);
                }
                store(scores + head * padded + first, sums_of(products) * float(call.scale));
            }
    }

    void add_distances() {
        Index position = call.positions[sentence * call.positions_stride + index], reach = call.reach;
        for (Index i = 0; i < count; i++) {
            Index distance = uint32_t(seen[i]) / uint32_t(call.keys_per_position) - position;
            const float* entry = call.table + std::clamp(distance, -reach, reach) + reach;
            for (Index head = 0; head < call.heads; head++) scores[head * padded + i] += entry[head * (2 * reach + 1)];
        }
    }

    // A softmax, but for the division. Returns the sum to divide by.
    float exponentiate(float* row) const {
        std::fill(row + count, row + padded, -INF);
        Floats highest = spread(-INF), sums{};
        for (Index i = 0; i < padded; i += LANES) highest = maximum(highest, load(row + i));
        float shift = maximum_of(highest);
        for (Index i = 0; i < padded; i += LANES) {
            Floats weights = exponential(load(row + i) - shift);
            store(row + i, weights), sums += weights;
        }
        return sum_of(sums);
    }

    template <int COUNT>
    INLINE void mix(const float* weights, float share, Index column) const {
        Floats sums[COUNT] = {};
        for (Index i = 0; i < count; i++) {
            const Number* value = keys + (seen[i] * 2 + 1) * width + column;
            UNROLLED for (int v = 0; v < COUNT; v++) sums[v] += weights[i] * load(value + v * LANES);
        }
        UNROLLED for (int v = 0; v < COUNT; v++) store(call.context + place + column + v * LANES, sums[v] * share);
    }
};

EXPORTED attention(const Attention* given, Index threads) {
    const Attention call = *given;
    Index room = round_up(call.keys, LANES) + LANES;
    auto seen = scratch<Index>(threads * room);
    auto scores = scratch<float>(threads * room * call.heads);
    if (!seen || !scores) return false;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (Index query = 0; query < call.sentences * call.queries; query++) {
        Index sentence = query / call.queries, index = query % call.queries, own = omp_get_thread_num() * room;
        if (call.is_bf16) Query<BFloat16>{call, sentence, index, &seen[own], &scores[own * call.heads]}.attend();
        else Query<float>{call, sentence, index, &seen[own], &scores[own * call.heads]}.attend();
    }
    return true;
}
