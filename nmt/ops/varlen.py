"""How a batch's tokens are laid out in its hidden states: padded, or variable-length (varlen) with no padding."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_skips_padding: list[bool] = [True]


@contextmanager
def skipping_padding(is_enabled: bool) -> Iterator[None]:
    """Set whether CPU training unpads its batches. A GPU never does, because counting the real tokens needs a sync."""
    _skips_padding.append(is_enabled)
    try:
        yield
    finally:
        _skips_padding.pop()


def layout_for(mask: Tensor, may_unpad: bool = True) -> "PaddedLayout | VarlenLayout":
    """A boolean mask means a padded batch, and an integer one holds the segment ids of a varlen batch."""
    if mask.dtype != torch.bool:
        return VarlenLayout(mask)
    return PaddedLayout(mask, may_unpad and mask.is_cpu and _skips_padding[-1] and torch.is_grad_enabled())


class PaddedLayout:
    """A batch that arrives padded. Its states are [sentences, length, ...], or if unpadded, [1, real tokens, ...]."""

    def __init__(self, mask: Tensor, is_unpadded: bool) -> None:
        self.mask, self.is_unpadded = mask, is_unpadded  # [sentences, length], with padding on the right
        self.lengths = mask.sum(1)
        rows = self.lengths if is_unpadded else torch.full_like(self.lengths, mask.size(1))
        self.offsets = F.pad(rows.cumsum(0), (1, 0))  # each sentence's first row, and then the total (cu_seqlens)
        if is_unpadded:
            self._real_indices = mask.flatten().nonzero()[:, 0]
            self._pad_indices = (mask.flatten().cumsum(0) - 1).clamp_(min=0)

    @cached_property
    def positions(self) -> Tensor:
        """[1, length], before unpadding."""
        return torch.arange(self.mask.size(1), device=self.mask.device)[None]

    def visible(self, is_causal: bool = False) -> Tensor | None:
        """`Mask.visible`. Padding is on the right, so the causal mask already hides it."""
        return self.positions[:, None] <= self.positions[:, :, None] if is_causal else self.mask[:, None]

    def attend_to(self, keys: "PaddedLayout | VarlenLayout", is_causal: bool = False) -> "LayoutPair":
        assert isinstance(keys, PaddedLayout)
        return LayoutPair(self, keys, is_causal)

    def unpad(self, padded: Tensor) -> Tensor:
        """Convert [1 or sentences, length, ...] to this layout."""
        if not self.is_unpadded:
            return padded
        indices = self._real_indices if len(padded) > 1 else self._real_indices % self.mask.size(1)
        return padded.flatten(0, 1).index_select(0, indices)[None]

    def pad(self, x: Tensor) -> Tensor:
        """The inverse of `unpad`. Padding positions repeat their sentence's last token."""
        if not self.is_unpadded:
            return x
        return x.flatten(0, 1).index_select(0, self._pad_indices).unflatten(0, self.mask.shape)


class LayoutPair(NamedTuple):
    """The layouts of attention's queries and keys. A query sees its sentence's keys, or if causal, those up to it."""

    queries: PaddedLayout
    keys: PaddedLayout
    is_causal: bool = False


class VarlenLayout:
    """A batch that arrives concatenated, as [1, tokens, ...]. It needs no sync, and its one size is the token count."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask  # [1, tokens]: ascending segment ids. A source and its target have the same id.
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
    """Which keys each query of a varlen batch sees, and the reverse. All are int32 and ascend. Ends are exclusive."""

    starts: Tensor  # [queries]: the first key that each query sees
    ends: Tensor
    query_starts: Tensor  # [keys]: the first query that sees each key
    query_ends: Tensor


def _equal_range(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    first, end = (torch.searchsorted(ids, values, out_int32=True, right=right) for right in (False, True))
    return first, end
