// Attention for inference, a few queries at a time. It reads only the visible keys, in place, so padding and finished
// beams cost no time. Each sum runs in key order, so a query's result does not depend on the rest of the batch.
#pragma once

#include "simd.h"

// Strides are in elements, and are 0 where a tensor is broadcast. It mirrors `AttentionCall` in cpu/attention.py.
struct Attention {
    Index sentences, queries, keys, heads, head_width;  // head_width is a multiple of 32
    const float* query;
    const void* kv;
    const bool* visible;
    float* context;
    Index is_bf16, sentence_stride, visible_sentence_stride, visible_query_stride;
    double scale;
    const float* table;      // null, or the distance bias: [heads, 2 * max_distance + 1]
    const Index* positions;  // of the queries
    Index max_distance, positions_stride, keys_per_position;
    // For the slots' KV cache, in place of `visible` (see cached_attention.py). `keys` is then only an upper bound.
    const Index *slots, *source_lengths, *backpointers;
    const void* new_kv;  // with backpointers: this step's keys and values, which are stored in the cache first
    Index capacity;
};

// 2 * LANES consecutive values. bf16 is fastest to split into even and odd elements, so its lanes are in that order.
struct Pair {
    Floats a, b;
};

INLINE Pair load_pair(const float* from) { return {load(from), load(from + LANES)}; }

INLINE Pair load_pair(const BFloat16* from) {
    Words bits = read<Words>(from);
    return {(Floats)(bits << 16), (Floats)(bits & 0xffff0000)};
}

template <class T>
INLINE Pair to_lane_order(Pair x) {
    if constexpr (sizeof(T) == 4) return x;
    return {shuffle(x.a, x.b, [](int i) { return 2 * i; }), shuffle(x.a, x.b, [](int i) { return 2 * i + 1; })};
}

template <class T>
INLINE Pair from_lane_order(Pair x) {
    if constexpr (sizeof(T) == 4) return x;
    return {shuffle(x.a, x.b, [](int i) { return i / 2 + i % 2 * LANES; }),
            shuffle(x.a, x.b, [](int i) { return (i + LANES) / 2 + i % 2 * LANES; })};
}

// Prefetches the keys and values of the next group of queries while this group is computed.
struct Prefetcher {
    const char* rows;
    const int32_t *next, *last;
    Index row_bytes, offset = 0;

    INLINE void prefetch(Index bytes) {
        const char* from = rows + *next * row_bytes + offset;
        for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(from + i, 0, 2);
        if ((offset += bytes) >= row_bytes) offset = 0, next += next < last;
    }
};

// One thread's work, in groups of GROUP queries of one sentence. A partial group repeats its last query.
template <class T, int GROUP, class HeadWidth>
class AttentionWorker {
    static constexpr int KEYS = LANES / GROUP;  // in a vector of scores, which are laid out as [heads, keys, GROUP]
    const Attention call;
    const HeadWidth head_width;
    const Index width = call.heads * head_width, groups = (call.queries + GROUP - 1) / GROUP;
    const Index max_keys = round_up(call.keys, LANES) + LANES;
    const Scratch<int32_t> lists{4 * max_keys}, distances{max_keys * GROUP};
    const Scratch<float> queries{GROUP * width}, mask_bias{max_keys * GROUP}, scores{call.heads * max_keys * GROUP};

    struct Group {
        Index sentence, first;
        const T* rows;  // of keys and values
        int32_t* keys;        // those that any of its queries sees, padded to a whole vector with the last one
        int32_t* query_bits;  // for each of those keys, a bit for each query that sees it
        Index count;
    };

  public:
    AttentionWorker(const Attention& call, HeadWidth head_width) : call(call), head_width(head_width) {}

    bool run(Index thread, Index threads) const {
        if (!(lists && distances && queries && mask_bias && scores)) return false;
        Index all = call.sentences * groups, index = all * thread / threads, end = all * (thread + 1) / threads;
        if (index == end) return true;
        Group group = find_keys(index);
        Prefetcher first = prefetcher_for(group);  // no earlier group has prefetched the first one
        for (Index key = 0; key < group.count; key++) first.prefetch(first.row_bytes);
        for (Group next = group; index < end; index++, group = next) {
            if (index + 1 < end) next = find_keys(index + 1);
            Prefetcher ahead = prefetcher_for(next);
            if (call.new_kv) store_new_kv(group);
            prepare(group);
            score(group, ahead);
            for (Index head = 0; head < call.heads; head++) {
                exp_shifted(group, head);
                Index column = head * head_width, stop = column + head_width;
                constexpr int PAIRS = LANES == 16 || GROUP == 1 ? 2 : 1;  // of sums that fit in the registers
                for (; column + PAIRS * 2 * LANES <= stop; column += PAIRS * 2 * LANES)
                    sum_values<PAIRS>(group, head, column, ahead);
                if (column < stop) sum_values<1>(group, head, column, ahead);
            }
        }
        return true;
    }

  private:
    Prefetcher prefetcher_for(const Group& group) const {
        const int32_t* last = group.keys + std::max<Index>(group.count - 1, 0);
        return {reinterpret_cast<const char*>(group.rows), group.keys, last, Index(2 * width * sizeof(T))};
    }

    Index query_of(const Group& group, int member) const { return std::min(group.first + member, call.queries - 1); }

    Index index_of(const Group& group, int member) const {
        return (group.sentence * call.queries + query_of(group, member)) * width;
    }

    Index position_of(const Group& group, int member) const {
        if (call.slots) return call.positions[group.sentence];
        return call.positions[group.sentence * call.positions_stride + query_of(group, member)];
    }

    Group find_keys(Index index) const {
        Index sentence = index / groups, slot = call.slots ? call.slots[sentence] : sentence;
        const T* rows = static_cast<const T*>(call.kv) + slot * call.sentence_stride;
        int32_t* list = &lists[index % 2 * 2 * max_keys];
        Group group{sentence, index % groups * GROUP, rows, list, list + max_keys, 0};
        if (call.backpointers) follow_backpointers(group, slot);
        else if (call.source_lengths) list_source(group, slot);
        else list_visible(group);
        std::fill_n(group.keys + group.count, LANES, group.count ? group.keys[group.count - 1] : 0);
        return group;
    }

    void list_visible(Group& group) const {
        const bool* visible = call.visible + group.sentence * call.visible_sentence_stride;
        for (int32_t key = 0; key < call.keys; key++) {
            int32_t query_bits = 0;
            UNROLLED for (int member = 0; member < GROUP; member++)
                query_bits |= visible[query_of(group, member) * call.visible_query_stride + key] << member;
            group.keys[group.count] = key, group.query_bits[group.count] = query_bits, group.count += query_bits != 0;
        }
    }

    void list_source(Group& group, Index slot) const {
        for (; group.count < call.source_lengths[slot]; group.count++)
            group.keys[group.count] = group.count * call.keys_per_position, group.query_bits[group.count] = -1;
    }

    // Cache indirection. Beams share most of their history, and a shared key is listed only once.
    void follow_backpointers(Group& group, Index slot) const {
        const Index *backpointers = call.backpointers + slot * call.queries * call.capacity;
        const Index current = position_of(group, 0);
        for (Index position = 0; position <= current; position++)
            for (Index member = 0, first = group.count; member < GROUP; member++) {
                Index beam = query_of(group, member);
                if (position < current) beam = backpointers[beam * call.capacity + position];
                int32_t key = position * call.keys_per_position + beam;
                Index index = std::find(group.keys + first, group.keys + group.count, key) - group.keys;
                if (index == group.count) group.keys[index] = key, group.query_bits[index] = 0, group.count++;
                group.query_bits[index] |= 1 << member;
            }
    }

    void store_new_kv(const Group& group) const {
        T* rows = const_cast<T*>(group.rows) + position_of(group, 0) * call.keys_per_position * 2 * width;
        Index beams = std::min<Index>(GROUP, call.queries - group.first);
        const T* new_kv = static_cast<const T*>(call.new_kv) + 2 * index_of(group, 0);
        std::copy_n(new_kv, beams * 2 * width, rows + group.first * 2 * width);
    }

    // Prepares what all heads share: the queries in the keys' lane order, and each score's mask and distance.
    void prepare(const Group& group) const {
        for (int member = 0; member < GROUP; member++) {
            for (Index i = 0; i < width; i += 2 * LANES) {
                Pair query = to_lane_order<T>(load_pair(call.query + index_of(group, member) + i));
                store(&queries[i * GROUP + member * 2 * LANES], query.a);
                store(&queries[i * GROUP + member * 2 * LANES + LANES], query.b);
            }
            for (Index i = 0; i < round_up(group.count, KEYS); i++)
                mask_bias[i * GROUP + member] = i < group.count && group.query_bits[i] >> member & 1 ? 0 : -INF;
            if (!call.table) continue;
            Index position = position_of(group, member);
            for (Index i = 0; i < group.count; i++) {
                Index distance = group.keys[i] / int32_t(call.keys_per_position) - position;
                distances[i * GROUP + member] =
                    std::clamp(distance, -call.max_distance, call.max_distance) + call.max_distance;
            }
        }
    }

    INLINE void score(const Group& group, Prefetcher& ahead) const {
        for (Index first = 0; first < group.count; first += KEYS)
            for (Index head = 0; head < call.heads; head++) {
                Floats products[LANES];
                UNROLLED for (int k = 0; k < KEYS; k++) {
                    const T* row = group.rows + group.keys[first + k] * Index{2} * width + head * head_width;
                    Floats sums[GROUP] = {};
                    ahead.prefetch(head_width * sizeof(T));
                    for (Index i = 0; i < head_width; i += 2 * LANES) {
                        Pair key = load_pair(row + i);
                        UNROLLED for (int member = 0; member < GROUP; member++) {
                            Pair query = load_pair(&queries[(head * head_width + i) * GROUP + member * 2 * LANES]);
                            sums[member] = fmadd(key.b, query.b, fmadd(key.a, query.a, sums[member]));
                        }
                    }
                    UNROLLED for (int member = 0; member < GROUP; member++) products[k * GROUP + member] = sums[member];
                }
                Floats masked = fmadd(reduce_sums(products), broadcast(call.scale), load(&mask_bias[first * GROUP]));
                store(&scores[(head * max_keys + first) * GROUP], masked);
            }
    }

    // The softmax's numerators. `sum_values` divides by their sum.
    INLINE void exp_shifted(const Group& group, Index head) const {
        float* row = &scores[head * max_keys * GROUP];
        Index size = group.count * GROUP;
        if (call.table) {
            const float* table = call.table + head * (2 * call.max_distance + 1);
            for (Index i = 0; i < size; i++) row[i] += table[distances[i]];
        }
        Floats max = broadcast(-INF);
        for (Index i = 0; i < size; i += LANES) max = maximum(max, load(row + i));
        max = reduce<GROUP>(max, maximum);
        for (Index i = 0; i < size; i += LANES) store(row + i, fast_exp(load(row + i) - max));
    }

    template <int PAIRS>
    INLINE void sum_values(const Group& group, Index head, Index column, Prefetcher& ahead) const {
        typedef float Totals __attribute__((vector_size(16)));  // one per query; any further lanes are unused
        const float* weights = &scores[head * max_keys * GROUP];
        Pair sums[GROUP][PAIRS] = {};
        Totals totals{};
        for (Index i = 0; i < group.count; i++, weights += GROUP) {
            const T* values = group.rows + (group.keys[i] * Index{2} + 1) * width + column;
            ahead.prefetch(PAIRS * 2 * LANES * sizeof(T));
            totals += read<Totals>(weights);
            UNROLLED for (int p = 0; p < PAIRS; p++) {
                Pair value = load_pair(values + p * 2 * LANES);
                UNROLLED for (int member = 0; member < GROUP; member++) {
                    Pair& sum = sums[member][p];
                    Floats weight = broadcast(weights[member]);
                    sum = {fmadd(weight, value.a, sum.a), fmadd(weight, value.b, sum.b)};
                }
            }
        }
        UNROLLED for (int member = 0; member < GROUP; member++)
            UNROLLED for (int p = 0; p < PAIRS; p++) {
                float* to = call.context + index_of(group, member) + column + p * 2 * LANES;
                float inverse = 1 / totals[member];
                Pair sum = from_lane_order<T>(sums[member][p]);
                store(to, sum.a * inverse), store(to + LANES, sum.b * inverse);
            }
    }
};

template <class T, class HeadWidth>
bool attend(const Attention& call, HeadWidth head_width) {
    Index thread = omp_get_thread_num(), threads = omp_get_num_threads();
    if (call.queries == 1) return AttentionWorker<T, 1, HeadWidth>(call, head_width).run(thread, threads);
    return AttentionWorker<T, 4, HeadWidth>(call, head_width).run(thread, threads);
}

template <class T>
bool attend(const Attention& call) {
    if (call.head_width == 32) return attend<T>(call, Constant<32>{});
    return call.head_width == 64 ? attend<T>(call, Constant<64>{}) : attend<T>(call, call.head_width);
}

EXPORTED attention(const Attention* call, Index threads) {
    bool ok = true;
#pragma omp parallel num_threads(threads) reduction(&& : ok)
    ok = call->is_bf16 ? attend<BFloat16>(*call) : attend<float>(*call);
    return ok;
}
