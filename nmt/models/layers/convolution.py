"""The Universal Transformer's convolutional transition."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nmt.models.layers.blocks import Projection, ResidualBlock
from nmt.models.state import DecodeState


class SeparableConvolution(nn.Module):
    """A depthwise convolution, followed by the pointwise projection `mix`."""

    def __init__(self, inputs: int, outputs: int, kernel_size: int, causal: bool, dropout: float) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.randn(kernel_size, inputs) * kernel_size**-0.5)
        self.mix = Projection(inputs, outputs, dropout=dropout)
        self._padding = (kernel_size - 1, 0) if causal else (kernel_size // 2, kernel_size // 2)

    def depthwise(self, x: Tensor, mask: Tensor | None, state: DecodeState | None, name: Hashable) -> Tensor:
        """With a state, x is [sentences, beams * count, inputs], and each beam caches its last inputs under `name`."""
        if state is None:
            return self._convolve(F.pad(x if mask is None else x * mask[:, :, None], (0, 0, *self._padding)))
        x, context = x.unflatten(1, (state.beams, -1)), self._padding[0]
        padded = torch.cat([state.per_beam[name], x], dim=2) if name in state.per_beam else F.pad(x, (0, 0, context, 0))
        state.per_beam[name] = padded[:, :, -context:]
        return self._convolve(padded).flatten(1, 2)

    def _convolve(self, padded: Tensor) -> Tensor:
        # Shifted multiply-adds, because `conv1d` needs channels first, and plans again for each batch shape.
        length = padded.size(-2) - len(self.taps) + 1
        first, *others = self.taps.to(padded.dtype)
        total = padded.narrow(-2, 0, length) * first
        for shift, tap in enumerate(others, 1):
            total = total.addcmul(padded.narrow(-2, shift, length), tap)
        return total


class ConvolutionBlock(ResidualBlock):
    def __init__(self, width: int, inner: int, dropout: float, activation_dropout: float, causal: bool) -> None:
        super().__init__(width, dropout)
        self.expand = SeparableConvolution(width, inner, 3, causal, activation_dropout)
        self.output = SeparableConvolution(inner, width, 5, causal, dropout)

    def forward(self, x: Tensor, mask: Tensor | None, state: DecodeState | None, step: int) -> Tensor:
        inner = self.expand.mix(self.expand.depthwise(self.norm(x), mask, state, (step, "expand")), "relu")
        return self.add_residual(x, self.output.mix, self.output.depthwise(inner, mask, state, (step, "output")))
