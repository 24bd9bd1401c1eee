// One step of an LSTM, after its GEMMs. Gates are [rows, 4, width], in torch's order: input, forget, cell, output.
#pragma once

#include "activation.h"
#include "tensor.h"

INLINE Floats fast_tanh(Floats x) { return 2 * sigmoid(2 * x) - 1; }

// `gates` receives the activated gates, for the backward pass.
EXPORTED lstm_cell(
    Tensor from_input, Tensor from_state, Tensor cell, Index rows, Index width, Tensor gates, Tensor output,
    Tensor new_cell, Index threads
) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 4)
    for (Index row = 0; row < rows; row++)
        for (Index i = 0, index = row * width; i < width; i += LANES, index += LANES) {
            Floats gate[4];
            UNROLLED for (int part = 0; part < 4; part++) {
                Index at = (4 * row + part) * width + i;
                Floats sum = from_input.get(at, width - i) + from_state.get(at, width - i);
                gates.put(at, gate[part] = part == 2 ? fast_tanh(sum) : sigmoid(sum), width - i);
            }
            Floats c = gate[1] * cell.get(index, width - i) + gate[0] * gate[2];
            new_cell.put(index, c, width - i), output.put(index, gate[3] * fast_tanh(c), width - i);
        }
    return true;
}

EXPORTED lstm_cell_backward(
    Tensor gates, Tensor cell, Tensor new_cell, Tensor d_output, Tensor d_new_cell, Index rows, Index width,
    Tensor d_gates, Tensor d_cell, Index threads
) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 4)
    for (Index row = 0; row < rows; row++)
        for (Index i = 0, index = row * width; i < width; i += LANES, index += LANES) {
            Index count = width - i, at = 4 * row * width + i;
            Floats gate_i = gates.get(at, count), gate_f = gates.get(at + width, count);
            Floats gate_g = gates.get(at + 2 * width, count), gate_o = gates.get(at + 3 * width, count);
            Floats tanh_c = fast_tanh(new_cell.get(index, count)), d_h = d_output.get(index, count);
            Floats d_c = d_new_cell.get(index, count) + d_h * gate_o * (1 - tanh_c * tanh_c);
            d_gates.put(at, d_c * gate_g * gate_i * (1 - gate_i), count);
            d_gates.put(at + width, d_c * cell.get(index, count) * gate_f * (1 - gate_f), count);
            d_gates.put(at + 2 * width, d_c * gate_i * (1 - gate_g * gate_g), count);
            d_gates.put(at + 3 * width, d_h * tanh_c * gate_o * (1 - gate_o), count);
            d_cell.put(index, d_c * gate_f, count);
        }
    return true;
}
