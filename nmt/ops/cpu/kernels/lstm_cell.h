// One step of an LSTM, after its products. Gates are [rows, 4, width]: write, keep, content and show.
#pragma once

#include "activation.h"
#include "tensor.h"

INLINE Floats tangent(Floats x) { return 2 * sigmoid(2 * x) - 1; }  // hyperbolic

// `gates` gets their activated values, for the backward pass.
EXPORTED lstm_cell(
    Numbers from_input, Numbers from_state, Numbers memory, Index rows, Index width, Numbers gates, Numbers output,
    Numbers new_memory, Index threads
) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 4)
    for (Index row = 0; row < rows; row++)
        for (Index i = 0, place = row * width; i < width; i += LANES, place += LANES) {
            Floats gate[4];
            UNROLLED for (int part = 0; part < 4; part++) {
                Index at = (4 * row + part) * width + i;
                Floats sum = from_input.get(at, width - i) + from_state.get(at, width - i);
                gates.put(at, gate[part] = part == 2 ? tangent(sum) : sigmoid(sum), width - i);
            }
            Floats kept = gate[1] * memory.get(place, width - i) + gate[0] * gate[2];
            new_memory.put(place, kept, width - i), output.put(place, gate[3] * tangent(kept), width - i);
        }
    return true;
}

EXPORTED lstm_cell_gradients(
    Numbers gates, Numbers memory, Numbers new_memory, Numbers output_gradient, Numbers new_memory_gradient, Index rows,
    Index width, Numbers gate_gradients, Numbers memory_gradient, Index threads
) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 4)
    for (Index row = 0; row < rows; row++)
        for (Index i = 0, place = row * width; i < width; i += LANES, place += LANES) {
            Index left = width - i, at = 4 * row * width + i;
            Floats write = gates.get(at, left), keep = gates.get(at + width, left);
            Floats content = gates.get(at + 2 * width, left), show = gates.get(at + 3 * width, left);
            Floats shown = tangent(new_memory.get(place, left)), of_output = output_gradient.get(place, left);
            Floats of_memory = new_memory_gradient.get(place, left) + of_output * show * (1 - shown * shown);
            gate_gradients.put(at, of_memory * content * write * (1 - write), left);
            gate_gradients.put(at + width, of_memory * memory.get(place, left) * keep * (1 - keep), left);
            gate_gradients.put(at + 2 * width, of_memory * write * (1 - content * content), left);
            gate_gradients.put(at + 3 * width, of_output * shown * show * (1 - show), left);
            memory_gradient.put(place, of_memory * keep, left);
        }
    return true;
}
