"""The Universal Transformer's other transition: depthwise-separable convolutions."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nmt.models.layers.blocks import Projection, ResidualBlock
from nmt.models.state import DecodeState


class SeparableConvolution(nn.Module):
    """`slide` works along each channel, and then `mix` across them."""

    def __init__(self, inputs: int, outputs: int, span: int, causal: bool, dropout: float) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.randn(span, inputs) * span**-0.5)
        self.mix = Projection(inputs, outputs, dropout=dropout)
        self._margins = (span - 1, 0) if causal else (span // 2, span // 2)

    def slide(self, x: Tensor, mask: Tensor | None, state: DecodeState | None, name: Hashable) -> Tensor:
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
        return total


class ConvolutionBlock(ResidualBlock):
    def __init__(self, width: int, inner: int, dropout: float, activation_dropout: float, causal: bool) -> None:
        super().__init__(width)
        self.expand = SeparableConvolution(width, inner, 3, causal, activation_dropout)
        self.output = SeparableConvolution(inner, width, 5, causal, dropout)

    def forward(self, x: Tensor, mask: Tensor | None, state: DecodeState | None, step: int) -> Tensor:
        inner = self.expand.mix(self.expand.slide(self.norm(x), mask, state, (step, "expand")), "relu")
        return self.leave(x, self.output.mix, self.output.slide(inner, mask, state, (step, "output")))
