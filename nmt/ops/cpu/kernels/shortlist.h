// An output layer that is computed only for a shortlist: tokens that all slots share, and each slot's own. They are
// copied from the whole layer's panels, so their logits are bit-identical to that layer's.
#pragma once

#include "linear.h"
#include "search.h"

// The layer has `shared` outputs, and then `capacity` for each slot. Both are whole panels. It mirrors `_Shortlist` in
// cpu/shortlist.py.
struct Shortlist {
    Layer layer;
    Index shared, capacity;
    const Index* counts;  // of each slot's own tokens
    const Index* tokens;  // [slots, shared + capacity]: the token of each column
};

// Output columns[i] of `to` becomes output tokens[i] of `from`.
EXPORTED copy_outputs(const Layer* to, const Index* columns, const Layer* from, const Index* tokens, Index count, Index) {
    Index groups = from->row_bytes() / 4;
    auto weights = [&](const Layer* layer, Index output) {
        return (int32_t*)layer->panels + output / PANEL * PANEL * groups + output % PANEL;
    };
    for (Index i = 0; i < count; i++) {
        Index column = columns[i], token = tokens[i];
        int32_t *target = weights(to, column), *source = weights(from, token);
        for (Index group = 0; group < groups * PANEL; group += PANEL) target[group] = source[group];
        const_cast<float*>(to->bias)[column] = from->bias[token];
        const_cast<float*>(to->scales)[column] = from->scales[token];
        const_cast<int32_t*>(to->weight_sums)[column] = from->weight_sums[token];
    }
    return true;
}

struct ShortlistCall : LinearCall {
    const Shortlist& shortlist;
    const Index* slots;
    Index beams;

    template <class Dot>
    void run() const {
        run_columns<Dot>(shortlist.shared);
#pragma omp for schedule(static)
        for (Index first = 0; first < rows; first += beams) {
            // Shifted to this slot, the layer has the slot's outputs right after the shared ones.
            Index slot = slots[first / beams], shift = slot * shortlist.capacity;
            Index end = shortlist.shared + shortlist.counts[slot];
            LinearCall own = *this;
            own.layer.panels += shift * layer.row_bytes();
            own.layer.bias += shift, own.layer.scales += shift, own.layer.weight_sums += shift;
            for (Index column = shortlist.shared; column < end; column += PANEL)
                own.run_panel<Dot>(first, first + beams, column, column + PANEL >= end);
            for (Index row = first; row < first + beams; row++)
                std::fill_n(static_cast<float*>(y) + row * layer.outputs + end, layer.outputs - end, -INF);
        }
    }
};

// x is [sentences, beams, inputs], and y is [sentences, beams, shared + capacity], with -inf after a slot's tokens.
EXPORTED shortlist_linear(
    const Shortlist* shortlist, const float* x, const Index* slots, Index sentences, Index beams, float* y, Index threads
) {
    LinearCall call{shortlist->layer, x, nullptr, sentences * beams, Activation::none, nullptr, y};
    call.layer.outputs = shortlist->shared + shortlist->capacity;
    return multiply(ShortlistCall{call, *shortlist, slots, beams}, threads);
}

// `shortlist_linear` and then `top_k`, on a few sentences at a time, so that a narrow model's logits stay in the cache.
EXPORTED shortlist_top_k(
    const Shortlist* shortlist, const float* x, const Index* slots, Index sentences, Index beams, Index k,
    const Index* forced, const bool* is_suppressed, Index eos, float* values, Index* tokens, Index threads
) {
    Index inputs = shortlist->layer.inputs, size = shortlist->shared + shortlist->capacity;
    Index step = std::min(sentences, inputs / 2 / beams + 1);  // fewer would spend more on rereading the weights
    Scratch<float> logits(step * beams * size);
    bool ok = bool(logits);
    for (Index first = 0; ok && first < sentences; first += step) {
        Index count = std::min(step, sentences - first), row = first * beams;
        ok = shortlist_linear(shortlist, x + row * inputs, slots + first, count, beams, logits.get(), threads) &&
             top_k(logits.get(), count * beams, size, k, true, forced + row, is_suppressed, eos, shortlist->tokens,
                   slots + first, beams, values + row * k, tokens + row * k, threads);
    }
    return ok;
}
