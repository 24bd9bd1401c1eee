"""LSTMs and GRUs, by the fastest route on each device. Sequences are [rows, length, width].

A state is [layers, parts, rows, width]. Its parts are the output and, in an LSTM, the cell.

One step of an LSTM or a GRU, after its products.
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


def cell(from_input: Tensor, from_state: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    """One step of one layer, given both its products [rows, gates * width] and the parts of its state."""
    if len(state) == 2 and (kernels := training_kernels(from_input, from_state, state[1])):
        return _LSTMCell.apply(from_input.contiguous(), from_state.contiguous(), state[1].contiguous(), kernels)
    if from_input.device.type != "cuda":
        return cell_reference(from_input, from_state, state)
    fused = torch.ops.aten._thnn_fused_lstm_cell if len(state) == 2 else torch.ops.aten._thnn_fused_gru_cell
    return fused(from_input, from_state, state[-1].to(from_input.dtype))[:-1]


def cell_reference(from_input: Tensor, from_state: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(state) == 2:
        write, keep, content, show = (from_state + from_input).chunk(4, dim=1)
        memory = torch.addcmul(keep.sigmoid() * state[1], write.sigmoid(), content.tanh())
        return show.sigmoid() * memory.tanh(), memory
    width = state[0].size(1)
    (input_gates, input_content), (state_gates, state_content) = (
        x.split(2 * width, 1) for x in (from_input, from_state)
    )
    reset, keep = (state_gates + input_gates).sigmoid().chunk(2, dim=1)
    content = torch.addcmul(input_content, reset, state_content).tanh()
    return (content + keep * (state[0] - content),)


class _LSTMCell(torch.autograd.Function):
    """The memory comes out in fp32, since it adds up many steps."""

    @staticmethod
    def forward(
        ctx: Any, from_input: Tensor, from_state: Tensor, memory: Tensor, kernels: Kernels
    ) -> tuple[Tensor, ...]:
        ctx.kernels, (rows, width) = kernels, memory.shape
        assert from_input.shape == from_state.shape == (rows, 4 * width)
        gates, output = torch.empty_like(from_state), from_state.new_empty(rows, width)
        new_memory = torch.empty_like(memory, dtype=torch.float32)
        kernels("lstm_cell", from_input, from_state, memory, rows, width, gates, output, new_memory)
        ctx.save_for_backward(gates, memory, new_memory)
        return output, new_memory

    @staticmethod
    @first_order_only
    def backward(ctx: Any, of_output: Tensor, of_new_memory: Tensor) -> tuple[Tensor | None, ...]:
        gates, memory, new_memory = ctx.saved_tensors
        of_gates, of_memory = torch.empty_like(gates), torch.empty_like(memory)
        given = of_output.contiguous(), of_new_memory.contiguous()
        ctx.kernels("lstm_cell_gradients", gates, memory, new_memory, *given, *memory.shape, of_gates, of_memory)
        return of_gates, of_gates, of_memory, None


# cuDNN gathers cast weights into one buffer, and says so. The cure that it offers does nothing for casts or for bf16.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous", module=__name__)


def run_bidirectional(rnn: nn.RNNBase, x: Tensor, mask: Tensor) -> Tensor:
    """A bidirectional network's outputs, which padding does not reach. Those at padded positions mean nothing.

    Each direction is a call of its own, and each sentence is reversed within its length. The reference is `rnn` on a
    packed sequence, which the CPU's fused kernel does not take, and whose lengths the host must wait for on a GPU.
    """
    rows, length = mask.shape
    times = (mask.sum(1) - 1 - torch.arange(length, device=x.device)[:, None]) % length
    mirrored = times * rows + torch.arange(rows, device=x.device)

    def reverse(steps: Tensor) -> Tensor:
        return steps.flatten(0, 1).index_select(0, mirrored.flatten()).view(steps.shape)

    x, weights = x.transpose(0, 1), layer_weights(rnn)
    zeros = x.new_zeros(1, state_parts(rnn), rows, rnn.hidden_size)
    for layer in range(rnn.num_layers):
        x = dropout(x, rnn.dropout if layer and rnn.training else 0.0)
        onward, _ = _one_way(rnn, weights[2 * layer : 2 * layer + 1], x, zeros)
        backward, _ = _one_way(rnn, weights[2 * layer + 1 : 2 * layer + 2], reverse(x), zeros)
        x = torch.cat([onward, reverse(backward)], dim=2)
    return x.transpose(0, 1)


def run_unidirectional(rnn: nn.RNNBase, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the last state of a one-way network."""
    outputs, state = _one_way(rnn, layer_weights(rnn), x.transpose(0, 1), state)
    return outputs.transpose(0, 1), state


def _one_way(rnn: nn.RNNBase, layers: Sequence[Sequence[Tensor]], x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return (_looped if training_kernels(x, layers[0][0]) else _fused)(rnn, layers, x, state)


def _looped(rnn: nn.RNNBase, layers: Sequence[Sequence[Tensor]], x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Our own products and cells. oneDNN's would reorder the weights for every call, in both passes."""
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
    """What `rnn` itself calls, one way over x [length, rows, width]: cuDNN on a GPU, and oneDNN on a CPU.

    The casts are ours. Asked for bf16, autocast runs cuDNN in fp16, where gradients underflow with no loss scale, and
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
    """For each layer and direction: the input's matrix, the state's matrix, and their two biases."""
    return rnn.all_weights  # type: ignore[return-value]


def state_parts(rnn: nn.RNNBase) -> int:
    return 2 if isinstance(rnn, nn.LSTM) else 1
