"""One step of an LSTM or a GRU, after its products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nmt.ops.gradients import first_order_only
from nmt.ops.native import Kernels, training_kernels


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
