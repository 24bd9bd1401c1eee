"""LSTMs and GRUs, with the fastest kernels on each device. Sequences are [rows, length, width].

A state is [layers, parts, rows, width]. Its parts are the hidden state and, in an LSTM, the cell state.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nmt.ops.activation import dropout
from nmt.ops.autograd import compute_dtype, first_order_only
from nmt.ops.cpu.native import Kernels, training_kernels
from nmt.ops.cpu.repeated_linear import RepeatedLinear
from nmt.ops.linear import linear

# cuDNN warns that it copies cast weights into one buffer. Its suggested fix does nothing for casts or for bf16.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous", module=__name__)


def cell(from_input: Tensor, from_state: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run one step of one layer, given the results of its two GEMMs, [rows, gates * width], and the state's parts."""
    if len(state) == 2 and (kernels := training_kernels(from_input, from_state, state[1])):
        return _LSTMCell.apply(from_input.contiguous(), from_state.contiguous(), state[1].contiguous(), kernels)
    if from_input.device.type != "cuda":
        return cell_reference(from_input, from_state, state)
    fused = torch.ops.aten._thnn_fused_lstm_cell if len(state) == 2 else torch.ops.aten._thnn_fused_gru_cell
    return fused(from_input, from_state, state[-1].to(from_input.dtype))[:-1]


def cell_reference(from_input: Tensor, from_state: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(state) == 2:
        i, f, g, o = (from_state + from_input).chunk(4, dim=1)
        c = torch.addcmul(f.sigmoid() * state[1], i.sigmoid(), g.tanh())
        return o.sigmoid() * c.tanh(), c
    width = state[0].size(1)
    input_gates, input_candidate = from_input.split(2 * width, 1)
    state_gates, state_candidate = from_state.split(2 * width, 1)
    reset, update = (state_gates + input_gates).sigmoid().chunk(2, dim=1)
    candidate = torch.addcmul(input_candidate, reset, state_candidate).tanh()
    return (candidate + update * (state[0] - candidate),)


class _LSTMCell(torch.autograd.Function):
    """The cell state is returned in fp32, since it accumulates over many steps."""

    @staticmethod
    def forward(ctx: Any, from_input: Tensor, from_state: Tensor, c: Tensor, kernels: Kernels) -> tuple[Tensor, ...]:
        ctx.kernels, (rows, width) = kernels, c.shape
        assert from_input.shape == from_state.shape == (rows, 4 * width)
        gates, output = torch.empty_like(from_state), from_state.new_empty(rows, width)
        new_c = torch.empty_like(c, dtype=torch.float32)
        kernels("lstm_cell", from_input, from_state, c, rows, width, gates, output, new_c)
        ctx.save_for_backward(gates, c, new_c)
        return output, new_c

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_output: Tensor, d_new_c: Tensor) -> tuple[Tensor | None, ...]:
        gates, c, new_c = ctx.saved_tensors
        d_gates, d_c = torch.empty_like(gates), torch.empty_like(c)
        gradients = d_output.contiguous(), d_new_c.contiguous()
        ctx.kernels("lstm_cell_backward", gates, c, new_c, *gradients, *c.shape, d_gates, d_c)
        return d_gates, d_gates, d_c, None


def run_bidirectional(rnn: nn.RNNBase, x: Tensor, mask: Tensor) -> Tensor:
    """Return a bidirectional RNN's outputs. Padding does not affect them, and those at padded positions are arbitrary.

    Each direction is a separate call, with each sentence reversed within its length. The reference is `rnn` on a
    `PackedSequence`, which the CPU's fused kernel does not accept, and whose lengths need a sync on a GPU.
    """
    rows, length = mask.shape
    times = (mask.sum(1) - 1 - torch.arange(length, device=x.device)[:, None]) % length
    reversed_rows = times * rows + torch.arange(rows, device=x.device)

    def reverse(steps: Tensor) -> Tensor:
        return steps.flatten(0, 1).index_select(0, reversed_rows.flatten()).view(steps.shape)

    x, weights = x.transpose(0, 1), layer_weights(rnn)
    zeros = x.new_zeros(1, state_parts(rnn), rows, rnn.hidden_size)
    for layer in range(rnn.num_layers):
        x = dropout(x, rnn.dropout if layer and rnn.training else 0.0)
        forward, _ = _one_way(rnn, weights[2 * layer : 2 * layer + 1], x, zeros)
        backward, _ = _one_way(rnn, weights[2 * layer + 1 : 2 * layer + 2], reverse(x), zeros)
        x = torch.cat([forward, reverse(backward)], dim=2)
    return x.transpose(0, 1)


def run_unidirectional(rnn: nn.RNNBase, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state."""
    outputs, state = _one_way(rnn, layer_weights(rnn), x.transpose(0, 1), state)
    return outputs.transpose(0, 1), state


def _one_way(rnn: nn.RNNBase, layers: Sequence[Sequence[Tensor]], x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return (_looped if training_kernels(x, layers[0][0]) else _fused)(rnn, layers, x, state)


def _looped(rnn: nn.RNNBase, layers: Sequence[Sequence[Tensor]], x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Loop over time with our GEMM and cell kernels. oneDNN would reorder the weights in every call, in both passes."""
    last = []
    for index, (from_input, from_state, input_bias, state_bias) in enumerate(layers):
        x = linear(dropout(x, rnn.dropout if index and rnn.training else 0.0), from_input, input_bias)
        recur, outputs = RepeatedLinear(from_state, state_bias), []
        parts: Sequence[Tensor] = state[index].unbind()
        for step in x:
            parts = cell(step, recur(parts[0]), parts)
            outputs.append(parts[0])
        x = torch.stack(outputs)
        last.append(torch.stack(list(parts)))
    return x, torch.stack(last)


def _fused(rnn: nn.RNNBase, layers: Sequence[Sequence[Tensor]], x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Run torch's fused RNN on x [length, rows, width]: cuDNN on a GPU, and oneDNN on a CPU.

    It casts by hand. Asked for bf16, autocast runs cuDNN in fp16, where gradients underflow without a loss scale, and
    it fails on a CPU that has no bf16 instructions.
    """
    dtype = compute_dtype(layers[0][0])
    weights = [weight.to(dtype) for layer in layers for weight in layer]
    x, parts = x.to(dtype), [part.contiguous() for part in state.to(dtype).unbind(1)]
    kernel: Any = torch.lstm if len(parts) == 2 else torch.gru
    arguments: dict[str, Any] = {"hx": parts if len(parts) == 2 else parts[0], "params": weights, "has_biases": True}
    arguments |= {"dropout": rnn.dropout, "train": rnn.training}
    with torch.autocast(x.device.type, enabled=False):
        outputs, *last = kernel(x, **arguments, num_layers=len(layers), bidirectional=False, batch_first=False)
    return outputs, torch.stack(last, dim=1)


def layer_weights(rnn: nn.RNNBase) -> list[list[Tensor]]:
    """For each layer and direction: weight_ih, weight_hh, bias_ih and bias_hh."""
    return rnn.all_weights  # type: ignore[return-value]


def state_parts(rnn: nn.RNNBase) -> int:
    return 2 if isinstance(rnn, nn.LSTM) else 1
