// Attention for a few queries at a time. It reads only the keys that they may see, where those lie, so padding and dead
// beams cost no time. Each sum runs in the keys' order, so a query's result does not depend on its company.
#pragma once

#include <omp.h>

#include "simd.h"

// Strides count elements, and are 0 where a tensor is broadcast. Mirrored in cpu/attention.py.
struct Attention {
    Index sentences, queries, keys, heads, head_width;  // head_width is a multiple of 32
    const float* query;
    const void* keys_and_values;
    const bool* visible;
    float* context;
    Index is_bf16, sentence_stride, visible_sentence_stride, visible_query_stride;
    double scale;
    const float* table;      // null, or scores by distance: [heads, 2 * reach + 1]
    const Index* positions;  // the queries'
    Index reach, positions_stride, keys_per_position;
    // For a KV cache of slots, in place of `visible`: see cached_attention.py. `keys` then only bounds their number.
    const Index *slots, *source_lengths, *backpointers;
    const void* fresh;  // with backpointers: the queries' own keys and values, which are stored first
    Index capacity;
};

// Two vectors of neighbouring numbers. bf16 comes apart fastest into the even ones and the odd ones.
struct Pair {
    Floats a, b;
};

INLINE Pair load_pair(const float* from) { return {load(from), load(from + LANES)}; }

INLINE Pair load_pair(const BFloat16* from) {
    Words bits = read<Words>(from);
    return {(Floats)(bits << 16), (Floats)(bits & 0xffff0000)};
}

template <class Number>
INLINE Pair in_order_of(Pair x) {
    if constexpr (sizeof(Number) == 4) return x;
    return {shuffle(x.a, x.b, [](int i) { return 2 * i; }), shuffle(x.a, x.b, [](int i) { return 2 * i + 1; })};
}

template <class Number>
INLINE Pair from_order_of(Pair x) {
    if constexpr (sizeof(Number) == 4) return x;
    return {shuffle(x.a, x.b, [](int i) { return i / 2 + i % 2 * LANES; }),
            shuffle(x.a, x.b, [](int i) { return (i + LANES) / 2 + i % 2 * LANES; })};
}

// A walk through the rows that the next queries will need, so that they come from memory while these are worked on.
struct Prefetcher {
    const char* rows;
    const int32_t *next, *last;
    Index row_bytes, offset = 0;

    INLINE void fetch(Index bytes) {
        const char* from = rows + *next * row_bytes + offset;
        for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(from + i, 0, 2);
        if ((offset += bytes) >= row_bytes) offset = 0, next += next < last;
    }
};

// One thread's work, in groups of GROUP queries from one sentence. A short group repeats its last query.
template <class Number, int GROUP, class HeadWidth>
class Attender {
    static constexpr int KEYS = LANES / GROUP;  // in a vector of scores, which are laid out as [heads, keys, GROUP]
    const Attention call;
    const HeadWidth head_width;
    const Index width = call.heads * head_width, groups = (call.queries + GROUP - 1) / GROUP;
    const Index room = round_up(call.keys, LANES) + LANES;
    const Scratch<int32_t> lists{4 * room}, distances{room * GROUP};
    const Scratch<float> queries{GROUP * width}, hidden{room * GROUP}, scores{call.heads * room * GROUP};

    struct Group {
        Index sentence, first;
        const Number* rows;  // of keys and values
        int32_t* seen;       // the keys that any of its queries may see, and the last again up to a whole vector
        int32_t* viewers;    // for each of those, a bit for each query that may
        Index count;
    };

  public:
    Attender(const Attention& call, HeadWidth head_width) : call(call), head_width(head_width) {}

    bool run(Index thread, Index threads) const {
        if (!(lists && distances && queries && hidden && scores)) return false;
        Index all = call.sentences * groups, index = all * thread / threads, end = all * (thread + 1) / threads;
        if (index == end) return true;
        Group group = find_keys(index);
        Prefetcher first = walk(group);  // nothing comes before the first group, and for a lone sentence it is all
        for (Index key = 0; key < group.count; key++) first.fetch(first.row_bytes);
        for (Group next = group; index < end; index++, group = next) {
            if (index + 1 < end) next = find_keys(index + 1);
            Prefetcher ahead = walk(next);
            if (call.fresh) store_fresh(group);
            prepare(group);
            score(group, ahead);
            for (Index head = 0; head < call.heads; head++) {
                exponentiate(group, head);
                Index column = head * head_width, stop = column + head_width;
                constexpr int MOST = LANES == 16 || GROUP == 1 ? 2 : 1;  // pairs of sums that the registers hold
                for (; column + MOST * 2 * LANES <= stop; column += MOST * 2 * LANES)
                    mix<MOST>(group, head, column, ahead);
                if (column < stop) mix<1>(group, head, column, ahead);
            }
        }
        return true;
    }

  private:
    Prefetcher walk(const Group& group) const {
        const int32_t* last = group.seen + std::max<Index>(group.count - 1, 0);
        return {reinterpret_cast<const char*>(group.rows), group.seen, last, Index(2 * width * sizeof(Number))};
    }

    Index query_of(const Group& group, int member) const { return std::min(group.first + member, call.queries - 1); }

    Index place_of(const Group& group, int member) const {
        return (group.sentence * call.queries + query_of(group, member)) * width;
    }

    Index position_of(const Group& group, int member) const {
        if (call.slots) return call.positions[group.sentence];
        return call.positions[group.sentence * call.positions_stride + query_of(group, member)];
    }

    Group find_keys(Index index) const {
        Index sentence = index / groups, slot = call.slots ? call.slots[sentence] : sentence;
        const Number* rows = static_cast<const Number*>(call.keys_and_values) + slot * call.sentence_stride;
        int32_t* list = &lists[index % 2 * 2 * room];
        Group group{sentence, index % groups * GROUP, rows, list, list + room, 0};
        if (call.backpointers) follow_backpointers(group, slot);
        else if (call.source_lengths) list_source(group, slot);
        else list_visible(group);
        std::fill_n(group.seen + group.count, LANES, group.count ? group.seen[group.count - 1] : 0);
        return group;
    }

    void list_visible(Group& group) const {
        const bool* visible = call.visible + group.sentence * call.visible_sentence_stride;
        for (int32_t key = 0; key < call.keys; key++) {
            int32_t viewers = 0;
            UNROLLED for (int member = 0; member < GROUP; member++)
                viewers |= visible[query_of(group, member) * call.visible_query_stride + key] << member;
            group.seen[group.count] = key, group.viewers[group.count] = viewers, group.count += viewers != 0;
        }
    }

    void list_source(Group& group, Index slot) const {
        for (; group.count < call.source_lengths[slot]; group.count++)
            group.seen[group.count] = group.count * call.keys_per_position, group.viewers[group.count] = -1;
    }

    // Beams share most of their past, and a shared key is listed once.
    void follow_backpointers(Group& group, Index slot) const {
        const Index *backpointers = call.backpointers + slot * call.queries * call.capacity, now = position_of(group, 0);
        for (Index position = 0; position <= now; position++)
            for (Index member = 0, first = group.count; member < GROUP; member++) {
                Index beam = query_of(group, member);
                if (position < now) beam = backpointers[beam * call.capacity + position];
                int32_t key = position * call.keys_per_position + beam;
                Index place = std::find(group.seen + first, group.seen + group.count, key) - group.seen;
                if (place == group.count) group.seen[place] = key, group.viewers[place] = 0, group.count++;
                group.viewers[place] |= 1 << member;
            }
    }

    void store_fresh(const Group& group) const {
        Number* rows = const_cast<Number*>(group.rows) + position_of(group, 0) * call.keys_per_position * 2 * width;
        Index beams = std::min<Index>(GROUP, call.queries - group.first);
        const Number* fresh = static_cast<const Number*>(call.fresh) + 2 * place_of(group, 0);
        std::copy_n(fresh, beams * 2 * width, rows + group.first * 2 * width);
    }

    // What all heads share: the queries in the keys' order of lanes, and each score's mask and distance.
    void prepare(const Group& group) const {
        for (int member = 0; member < GROUP; member++) {
            for (Index i = 0; i < width; i += 2 * LANES) {
                Pair query = in_order_of<Number>(load_pair(call.query + place_of(group, member) + i));
                store(&queries[i * GROUP + member * 2 * LANES], query.a);
                store(&queries[i * GROUP + member * 2 * LANES + LANES], query.b);
            }
            for (Index i = 0; i < round_up(group.count, KEYS); i++)
                hidden[i * GROUP + member] = i < group.count && group.viewers[i] >> member & 1 ? 0 : -INF;
            if (!call.table) continue;
            Index position = position_of(group, member);
            for (Index i = 0; i < group.count; i++) {
                Index distance = group.seen[i] / int32_t(call.keys_per_position) - position;
                distances[i * GROUP + member] = std::clamp(distance, -call.reach, call.reach) + call.reach;
            }
        }
    }

    INLINE void score(const Group& group, Prefetcher& ahead) const {
        for (Index first = 0; first < group.count; first += KEYS)
            for (Index head = 0; head < call.heads; head++) {
                Floats products[LANES];
                UNROLLED for (int k = 0; k < KEYS; k++) {
                    const Number* keys = group.rows + group.seen[first + k] * Index{2} * width + head * head_width;
                    Floats sums[GROUP] = {};
                    ahead.fetch(head_width * sizeof(Number));
                    for (Index i = 0; i < head_width; i += 2 * LANES) {
                        Pair key = load_pair(keys + i);
                        UNROLLED for (int member = 0; member < GROUP; member++) {
                            Pair query = load_pair(&queries[(head * head_width + i) * GROUP + member * 2 * LANES]);
                            sums[member] = fused(key.b, query.b, fused(key.a, query.a, sums[member]));
                        }
                    }
                    UNROLLED for (int member = 0; member < GROUP; member++) products[k * GROUP + member] = sums[member];
                }
                Floats masked = fused(sums_of(products), spread(call.scale), load(&hidden[first * GROUP]));
                store(&scores[(head * room + first) * GROUP], masked);
            }
    }

    // A softmax, but for the division.
    INLINE void exponentiate(const Group& group, Index head) const {
        float* row = &scores[head * room * GROUP];
        Index size = group.count * GROUP;
        if (call.table) {
            const float* table = call.table + head * (2 * call.reach + 1);
            for (Index i = 0; i < size; i++) row[i] += table[distances[i]];
        }
        Floats highest = spread(-INF);
        for (Index i = 0; i < size; i += LANES) highest = maximum(highest, load(row + i));
        highest = fold<GROUP>(highest, maximum);
        for (Index i = 0; i < size; i += LANES) store(row + i, exponential(load(row + i) - highest));
    }

    template <int PAIRS>
    INLINE void mix(const Group& group, Index head, Index column, Prefetcher& ahead) const {
        typedef float Totals __attribute__((vector_size(16)));  // one for each member, and with fewer than 4, junk
        const float* weights = &scores[head * room * GROUP];
        Pair sums[GROUP][PAIRS] = {};
        Totals totals{};
        for (Index i = 0; i < group.count; i++, weights += GROUP) {
            const Number* values = group.rows + (group.seen[i] * Index{2} + 1) * width + column;
            ahead.fetch(PAIRS * 2 * LANES * sizeof(Number));
            totals += read<Totals>(weights);
            UNROLLED for (int p = 0; p < PAIRS; p++) {
                Pair value = load_pair(values + p * 2 * LANES);
                UNROLLED for (int member = 0; member < GROUP; member++) {
                    Pair& sum = sums[member][p];
                    Floats weight = spread(weights[member]);
                    sum = {fused(weight, value.a, sum.a), fused(weight, value.b, sum.b)};
                }
            }
        }
        UNROLLED for (int member = 0; member < GROUP; member++)
            UNROLLED for (int p = 0; p < PAIRS; p++) {
                float *to = call.context + place_of(group, member) + column + p * 2 * LANES, share = 1 / totals[member];
                Pair sum = from_order_of<Number>(sums[member][p]);
                store(to, sum.a * share), store(to + LANES, sum.b * share);
            }
    }
};

template <class Number, class HeadWidth>
bool attend(const Attention& call, HeadWidth head_width) {
    Index thread = omp_get_thread_num(), threads = omp_get_num_threads();
    if (call.queries == 1) return Attender<Number, 1, HeadWidth>(call, head_width).run(thread, threads);
    return Attender<Number, 4, HeadWidth>(call, head_width).run(thread, threads);
}

template <class Number>
bool attend(const Attention& call) {
    return call.head_width == 64 ? attend<Number>(call, Constant<64>{}) : attend<Number>(call, call.head_width);
}

EXPORTED attention(const Attention* call, Index threads) {
    bool had_memory = true;
#pragma omp parallel num_threads(threads) reduction(&& : had_memory)
    had_memory = call->is_bf16 ? attend<BFloat16>(*call) : attend<float>(*call);
    return had_memory;
}
