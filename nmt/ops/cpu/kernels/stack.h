// All the layers of a Transformer's encoder, or of one step of its decoder. It only calls the other kernels, in the
// order of models/layers.py, but Python would take as long to do that as a small batch takes to compute.
#pragma once

#include "attention.h"
#include "linear.h"
#include "norm.h"
#include "rows.h"

// These three are mirrored in cpu/stack.py.
struct Block {
    const float *gain, *bias;  // the norm's
    double epsilon;
    const Layer *first, *second, *output;  // query and key_value, or expand and gate, which may be null
};

struct Stack {
    const Block* blocks;  // of each layer: self-attention, in a decoder cross-attention, and feed-forward
    Index layers, width, widest, is_post_norm;
    Activation activation;
};

struct Keys {
    char* rows;  // of keys and values
    Index sentence_stride;
};

class Pass {
    const Stack& stack;
    float* const x;
    const float* const waves;  // null without rotary positions
    const Index rows, threads;
    const Scratch<float> normed{rows * stack.width}, first{rows * stack.widest}, second{rows * stack.widest};

  public:
    Pass(const Stack& stack, float* x, const float* waves, Index rows, Index threads)
        : stack(stack), x(x), waves(waves), rows(rows), threads(threads) {}

    bool has_memory() const { return normed && first && second; }

    // With a KV cache, the new keys and values go into its open rows, or without those, into the mask's slots.
    bool attend_within(const Block& block, Attention mask, const Keys* cache, const Index* open_rows) const {
        const float* entered = enter(block);
        if (!(project(block.first, entered, first.get()) && project(block.second, entered, second.get()))) return false;
        if (waves) {
            Index width = block.first->outputs;
            rotate({first.get(), false}, rows, width, mask.heads, mask.head_width, waves, 1, threads);
            rotate({second.get(), mask.is_bf16}, rows, 2 * width, mask.heads, mask.head_width, waves, 1, threads);
        }
        Keys fresh{reinterpret_cast<char*>(second.get()), mask.queries * block.second->outputs};
        Index bytes = block.second->outputs * (mask.is_bf16 ? 2 : 4);
        if (open_rows) copy_rows(cache->rows, bytes, open_rows, fresh.rows, bytes, nullptr, rows, bytes, threads);
        else if (cache) mask.fresh = fresh.rows;
        return attend(block, mask, cache ? *cache : fresh);
    }

    bool attend_across(const Block& block, const Attention& mask, Keys source) const {
        return project(block.first, enter(block), first.get()) && attend(block, mask, source);
    }

    bool feed_forward(const Block& block) const {
        const float* entered = enter(block);
        if (!project(block.second ? block.second : block.first, entered, first.get(), stack.activation)) return false;
        if (block.second) {
            if (!project(block.first, entered, second.get())) return false;
            for (Index i = 0; i < rows * block.first->outputs; i++) first[i] *= second[i];
        }
        return leave(block);
    }

  private:
    bool project(const Layer* layer, const float* from, float* to, Activation activation = Activation::none) const {
        return linear(layer, from, rows, activation, nullptr, to, threads);
    }

    bool attend(const Block& block, Attention call, Keys keys) const {
        call.query = call.context = first.get();  // a query is read whole before its context is written
        call.keys_and_values = keys.rows, call.sentence_stride = keys.sentence_stride;
        return attention(&call, threads) && leave(block);
    }

    float* norm(const Block& block, float* to) const {
        normalise(x, rows, stack.width, block.gain, block.bias, block.epsilon, {to, false}, threads);
        return to;
    }

    const float* enter(const Block& block) const { return stack.is_post_norm ? x : norm(block, normed.get()); }

    bool leave(const Block& block) const {
        if (!linear(block.output, first.get(), rows, Activation::none, x, x, threads)) return false;
        if (stack.is_post_norm) norm(block, x);
        return true;
    }
};

// x is changed in place. An encoder has null for all that follows `within`.
EXPORTED run_stack(
    const Stack* stack, float* x, const float* waves, const Attention* within, const Keys* caches,
    const Index* open_rows, const Attention* across, const Keys* sources, Index threads
) {
    Pass pass(*stack, x, waves, within->sentences * within->queries, threads);
    bool had_memory = pass.has_memory();
    const Block* block = stack->blocks;
    for (Index layer = 0; had_memory && layer < stack->layers; layer++)
        had_memory = pass.attend_within(*block++, *within, caches ? caches + layer : nullptr, open_rows) &&
                     (!across || pass.attend_across(*block++, *across, sources[layer])) && pass.feed_forward(*block++);
    return had_memory;
}
