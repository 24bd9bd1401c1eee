"""Encoding a batch in slices, for decoding on a CPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_TOKENS_IN_A_SLICE = 768  # few enough to stay in the cache, and enough to pay for reading the weights


def in_slices(encode: Callable[[Tensor, Tensor], Tensor], source: Tensor, mask: Tensor) -> Tensor:
    """`encode(source, mask)` at the real tokens. A batch is sorted by length, so a slice of it has little padding."""
    is_large = len(source) > 1 and source.numel() > _TOKENS_IN_A_SLICE
    if not (is_large and source.is_cpu and torch.is_inference_mode_enabled()):
        return encode(source, mask)
    lengths, states = mask.sum(1).numpy(), None
    for rows in np.array_split(np.arange(len(source)), min(lengths.sum() // _TOKENS_IN_A_SLICE + 1, len(source))):
        part = slice(rows[0], rows[-1] + 1), slice(lengths[rows].max())
        encoded = encode(source[part], mask[part])
        if states is None:
            states = encoded.new_zeros(*source.shape, encoded.size(2))
        states[part] = encoded
    assert states is not None
    return states
