"""Where a batch's sentences lie in its hidden states."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_wishes: list[bool | None] = [None]


@contextmanager
def skipping_padding(wish: bool | None) -> Iterator[None]:
    """With None, a CPU skips it in training and a GPU does not, since it must stop to count the real tokens."""
    _wishes.append(wish)
    try:
        yield
    finally:
        _wishes.pop()


class Layout:
    """Padded, as [sentences, length, ...], or packed end to end, as [1, real tokens, ...]."""

    def __init__(self, mask: Tensor, is_packed: bool) -> None:
        self.mask, self.is_packed = mask, is_packed  # [sentences, length], with padding on the right
        self.lengths = mask.sum(1)
        rows = self.lengths if is_packed else torch.full_like(self.lengths, mask.size(1))
        self.offsets = F.pad(rows.cumsum(0), (1, 0))  # the row at which each sentence starts, and the number of rows
        if is_packed:
            self._real_places = mask.flatten().nonzero()[:, 0]
            self._origins = (mask.flatten().cumsum(0) - 1).clamp_(min=0)

    @classmethod
    def best_for(cls, mask: Tensor, may_pack: bool = True) -> "Layout":
        is_wished = mask.is_cpu if _wishes[-1] is None else _wishes[-1]
        return cls(mask, may_pack and is_wished and torch.is_grad_enabled())

    def pack(self, padded: Tensor) -> Tensor:
        """From [1 or sentences, length, ...] to this layout."""
        if not self.is_packed:
            return padded
        places = self._real_places if len(padded) > 1 else self._real_places % self.mask.size(1)
        return padded.flatten(0, 1).index_select(0, places)[None]

    def unpack(self, x: Tensor) -> Tensor:
        """Padding repeats its sentence's last token."""
        return x.flatten(0, 1).index_select(0, self._origins).unflatten(0, self.mask.shape) if self.is_packed else x


class Sides(NamedTuple):
    """Attention between whole sentences. A query sees all real keys, or if it is causal, those up to its own."""

    queries: Layout
    keys: Layout
    is_causal: bool = False
