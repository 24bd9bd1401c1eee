// Activation functions. The enum's order is that of ACTIVATIONS in ops/activation.py.
#pragma once

#include "simd.h"

enum class Activation : Index { none, relu, gelu, gelu_tanh, swish };

INLINE Floats sigmoid(Floats x) { return 1 / (1 + fast_exp(-x)); }

// Accurate to about 1e-7 (Abramowitz and Stegun, 7.1.26).
INLINE Floats normal_cdf(Floats x) {
    Floats z = maximum(x, -x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
    Floats series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    Floats tail = 0.5f * t * series * fast_exp(-z * z);
    return x < 0 ? tail : 1 - tail;
}

inline Floats activate(Floats x, Activation activation) {
    switch (activation) {
        case Activation::relu: return maximum(Floats{}, x);
        case Activation::gelu: return x * normal_cdf(x);
        case Activation::gelu_tanh: return x * sigmoid(1.595769122f * (x + 0.044715f * x * x * x));
        case Activation::swish: return x * sigmoid(x);
        default: return x;
    }
}

// Each activation is x * gate(x). Returns the gate and its derivative.
INLINE std::pair<Floats, Floats> gate_and_slope(Floats x, Activation activation) {
    if (activation == Activation::none) return {broadcast(1), Floats{}};
    if (activation == Activation::relu) return {x > 0 ? broadcast(1) : Floats{}, Floats{}};
    if (activation == Activation::gelu) return {normal_cdf(x), 0.398942280f * fast_exp(-0.5f * x * x)};
    bool is_swish = activation == Activation::swish;
    Floats gate = sigmoid(is_swish ? x : 1.595769122f * (x + 0.044715f * x * x * x)), slope = gate * (1 - gate);
    return {gate, is_swish ? slope : slope * 1.595769122f * (1 + 0.134145f * x * x)};
}
