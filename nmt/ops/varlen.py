"""Where a batch's sentences lie in its hidden states."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_wishes: list[bool] = [True]


@contextmanager
def skipping_padding(wish: bool) -> Iterator[None]:
    """Whether a CPU takes the padding out of a batch in training. A GPU would have to stop to count the real tokens."""
    _wishes.append(wish)
    try:
        yield
    finally:
        _wishes.pop()


def layout_for(mask: Tensor, may_unpad: bool = True) -> "PaddedLayout | VarlenLayout":
    """A mask that is not boolean has the segment ids of a variable-length batch."""
    if mask.dtype != torch.bool:
        return VarlenLayout(mask)
    return PaddedLayout(mask, may_unpad and mask.is_cpu and _wishes[-1] and torch.is_grad_enabled())


class PaddedLayout:
    """Padded, as [sentences, length, ...], or packed end to end, as [1, real tokens, ...]."""

    def __init__(self, mask: Tensor, is_unpadded: bool) -> None:
        self.mask, self.is_unpadded = mask, is_unpadded  # [sentences, length], with padding on the right
        self.lengths = mask.sum(1)
        rows = self.lengths if is_unpadded else torch.full_like(self.lengths, mask.size(1))
        self.offsets = F.pad(rows.cumsum(0), (1, 0))  # the row at which each sentence starts, and the number of rows
        if is_unpadded:
            self._real_places = mask.flatten().nonzero()[:, 0]
            self._origins = (mask.flatten().cumsum(0) - 1).clamp_(min=0)

    @cached_property
    def positions(self) -> Tensor:
        """[1, length], before packing."""
        return torch.arange(self.mask.size(1), device=self.mask.device)[None]

    def visible(self, is_causal: bool = False) -> Tensor | None:
        """As in `Mask`. Padding is on the right, so causal attention hides it without the mask."""
        return self.positions[:, None] <= self.positions[:, :, None] if is_causal else self.mask[:, None]

    def attend_to(self, keys: "PaddedLayout | VarlenLayout", is_causal: bool = False) -> "LayoutPair":
        assert isinstance(keys, PaddedLayout)
        return LayoutPair(self, keys, is_causal)

    def unpad(self, padded: Tensor) -> Tensor:
        """From [1 or sentences, length, ...] to this layout."""
        if not self.is_unpadded:
            return padded
        places = self._real_places if len(padded) > 1 else self._real_places % self.mask.size(1)
        return padded.flatten(0, 1).index_select(0, places)[None]

    def pad(self, x: Tensor) -> Tensor:
        """Padding repeats its sentence's last token."""
        return x.flatten(0, 1).index_select(0, self._origins).unflatten(0, self.mask.shape) if self.is_unpadded else x


class LayoutPair(NamedTuple):
    """Attention between whole sentences. A query sees all real keys, or if it is causal, those up to its own."""

    queries: PaddedLayout
    keys: PaddedLayout
    is_causal: bool = False


class VarlenLayout:
    """A batch that comes end to end, as [1, tokens, ...]. It needs no sync, and its only size is the token count."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask  # [1, tokens]: segment ids, which ascend. A source and its target have the same one.
        self.starts, self.ends = _equal_range(mask[0], mask[0])  # of each token's sentence
        self._tokens = torch.arange(mask.size(1), dtype=torch.int32, device=mask.device)
        self.positions = (self._tokens - self.starts).long()[None]

    def visible(self, is_causal: bool = False) -> Tensor | None:
        return None

    def attend_to(self, keys: "PaddedLayout | VarlenLayout", is_causal: bool = False) -> "VarlenRanges":
        if is_causal:
            return VarlenRanges(self.starts, self._tokens + 1, self._tokens, self.ends)
        return VarlenRanges(*_equal_range(keys.mask[0], self.mask[0]), *_equal_range(self.mask[0], keys.mask[0]))

    def unpad(self, x: Tensor) -> Tensor:
        return x

    pad = unpad


class VarlenRanges(NamedTuple):
    """Attention in a variable-length batch. Each is in int32, and ascends. An end is not part of its span."""

    starts: Tensor  # [queries]: of the keys that each sees
    ends: Tensor
    query_starts: Tensor  # [keys]: of the queries that see each
    query_ends: Tensor


def _equal_range(ids: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    first, end = (torch.searchsorted(ids, wanted, out_int32=True, right=right) for right in (False, True))
    return first, end
