// All layers of a Transformer's encoder, or of one decoder step, in one call. It only calls the other kernels, but with
// a small batch, calling them from Python takes as long as the arithmetic.
//
// This restates the blocks of nmt/models/layers/attention.py and blocks.py, so change them together. If they drift
// apart, test_the_fused_stack_matches_the_python_layers in tests/ops/test_kernels.py fails.
#pragma once

#include "attention.h"
#include "linear.h"
#include "norm.h"
#include "rows.h"

// cpu/stack.py mirrors these three structs.
struct Block {
    const float *gain, *bias;  // the norm's
    double epsilon;
    const Layer *first, *second, *output;  // query and key_value, or expand and gate, which may be null
};

struct Stack {
    const Block* blocks;  // for each layer: self-attention, cross-attention (in a decoder), and feed-forward
    Index layers, width, max_width, is_post_norm;
    Activation activation;
};

struct KeyValues {
    char* rows;
    Index sentence_stride;
};

class ForwardPass {
    const Stack& stack;
    float* const x;
    const float* const sin_cos;  // null without RoPE
    const Index rows, threads;
    const Scratch<float> normed{rows * stack.width}, first{rows * stack.max_width}, second{rows * stack.max_width};

  public:
    ForwardPass(const Stack& stack, float* x, const float* sin_cos, Index rows, Index threads)
        : stack(stack), x(x), sin_cos(sin_cos), rows(rows), threads(threads) {}

    bool has_memory() const { return normed && first && second; }

    // With a KV cache, the new keys and values go into its `write_rows` or, if those are null, into the mask's slots.
    bool self_attention(const Block& block, Attention mask, const KeyValues* cache, const Index* write_rows) const {
        const float* input = block_input(block);
        if (!(project(block.first, input, first.get()) && project(block.second, input, second.get()))) return false;
        if (sin_cos) {
            Index width = block.first->outputs;
            apply_rope({first.get(), false}, rows, width, mask.heads, mask.head_width, sin_cos, 1, threads);
            apply_rope({second.get(), mask.is_bf16}, rows, 2 * width, mask.heads, mask.head_width, sin_cos, 1, threads);
        }
        KeyValues new_kv{reinterpret_cast<char*>(second.get()), mask.queries * block.second->outputs};
        Index bytes = block.second->outputs * (mask.is_bf16 ? 2 : 4);
        if (write_rows) copy_rows(cache->rows, bytes, write_rows, new_kv.rows, bytes, nullptr, rows, bytes, threads);
        else if (cache) mask.new_kv = new_kv.rows;
        return attend(block, mask, cache ? *cache : new_kv);
    }

    bool cross_attention(const Block& block, const Attention& mask, KeyValues source) const {
        return project(block.first, block_input(block), first.get()) && attend(block, mask, source);
    }

    bool feed_forward(const Block& block) const {
        const float* input = block_input(block);
        if (!project(block.second ? block.second : block.first, input, first.get(), stack.activation)) return false;
        if (block.second) {
            if (!project(block.first, input, second.get())) return false;
            for (Index i = 0; i < rows * block.first->outputs; i++) first[i] *= second[i];
        }
        return add_residual(block);
    }

  private:
    bool project(const Layer* layer, const float* from, float* to, Activation activation = Activation::none) const {
        return linear(layer, from, rows, activation, nullptr, to, threads);
    }

    bool attend(const Block& block, Attention call, KeyValues keys) const {
        call.query = call.context = first.get();  // a query is fully read before its context is written
        call.kv = keys.rows, call.sentence_stride = keys.sentence_stride;
        return attention(&call, threads) && add_residual(block);
    }

    float* norm(const Block& block, float* to) const {
        normalize(x, rows, stack.width, block.gain, block.bias, block.epsilon, {to, false}, threads);
        return to;
    }

    const float* block_input(const Block& block) const { return stack.is_post_norm ? x : norm(block, normed.get()); }

    bool add_residual(const Block& block) const {
        if (!linear(block.output, first.get(), rows, Activation::none, x, x, threads)) return false;
        if (stack.is_post_norm) norm(block, x);
        return true;
    }
};

// x is updated in place. For an encoder, all pointers after `self_mask` are null.
EXPORTED run_stack(
    const Stack* stack, float* x, const float* sin_cos, const Attention* self_mask, const KeyValues* self_kv,
    const Index* write_rows, const Attention* cross_mask, const KeyValues* cross_kv, Index threads
) {
    ForwardPass pass(*stack, x, sin_cos, self_mask->sentences * self_mask->queries, threads);
    bool ok = pass.has_memory();
    const Block* block = stack->blocks;
    for (Index layer = 0; ok && layer < stack->layers; layer++)
        ok = pass.self_attention(*block++, *self_mask, self_kv ? self_kv + layer : nullptr, write_rows) &&
             (!cross_mask || pass.cross_attention(*block++, *cross_mask, cross_kv[layer])) &&
             pass.feed_forward(*block++);
    return ok;
}
