"""LSTMs and GRUs, by the fastest route on each device. Sequences are [rows, length, width].

A state is [layers, parts, rows, width]. Its parts are the output and, in an LSTM, the cell.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nmt.ops.cells import cell
from nmt.ops.dropout import dropout
from nmt.ops.linear import linear
from nmt.ops.native import training_kernels
from nmt.ops.precision import compute_dtype
from nmt.ops.repeated import RepeatedLinear

# cuDNN gathers cast weights into one buffer, and says so. The cure that it offers does nothing for casts or for bf16.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous", module=__name__)


def both_directions(rnn: nn.RNNBase, x: Tensor, mask: Tensor) -> Tensor:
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


def all_steps(rnn: nn.RNNBase, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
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
