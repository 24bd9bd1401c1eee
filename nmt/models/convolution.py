"""The Universal Transformer's other transition: depthwise-separable convolutions."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nmt.models.layers import Block, Projection
from nmt.models.state import DecodeState
from nmt.ops.dropout import add_dropout, relu_dropout


class SeparableConvolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, span: int, causal: bool) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.randn(span, inputs) * span**-0.5)
        self.mix = Projection(inputs, outputs)
        self._margins = (span - 1, 0) if causal else (span // 2, span // 2)

    def forward(self, x: Tensor, mask: Tensor | None, state: DecodeState | None, name: Hashable) -> Tensor:
        """With a state, x is [sentences, beams * count, inputs], and each beam keeps its last inputs under `name`."""
        if state is None:
            return self._slide(F.pad(x if mask is None else x * mask[:, :, None], (0, 0, *self._margins)))
        x, kept = x.unflatten(1, (state.beams, -1)), self._margins[0]
        padded = torch.cat([state.per_beam[name], x], dim=2) if name in state.per_beam else F.pad(x, (0, 0, kept, 0))
        state.per_beam[name] = padded[:, :, -kept:]
        return self._slide(padded).flatten(1, 2)

    def _slide(self, padded: Tensor) -> Tensor:
        # A few shifted products, where `conv1d` would want channels first and a new plan for each shape of batch.
        length = padded.size(-2) - len(self.taps) + 1
        first, *others = self.taps.to(padded.dtype)
        total = padded.narrow(-2, 0, length) * first
        for shift, tap in enumerate(others, 1):
            total = total.addcmul(padded.narrow(-2, shift, length), tap)
        return self.mix(total)


class ConvolutionBlock(Block):
    def __init__(self, width: int, inner: int, dropout: float, activation_dropout: float, causal: bool) -> None:
        super().__init__(width, dropout, activation_dropout)
        self.expand = SeparableConvolution(width, inner, 3, causal)
        self.output = SeparableConvolution(inner, width, 5, causal)

    def forward(self, x: Tensor, mask: Tensor | None, state: DecodeState | None, step: int) -> Tensor:
        inner = relu_dropout(self.expand(self.norm(x), mask, state, (step, "expand")), self.inner_dropout)
        return add_dropout(x, self.output(inner, mask, state, (step, "output")), self.dropout)
