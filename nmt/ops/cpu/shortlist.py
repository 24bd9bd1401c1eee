"""The output layer for a shortlist only. The reference is `MaskedHead` in decode/search/shortlist.py."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from nmt.ops.cpu.linear import Layer, PrepackedLinear, PrepackedWeights
from nmt.ops.search import AllowedTokens


class _Shortlist(ctypes.Structure):
    """`Shortlist` in kernels/shortlist.h."""

    _fields_ = (
        ("layer", Layer),
        ("shared", c_int64),
        ("capacity", c_int64),
        ("counts", c_void_p),
        ("tokens", c_void_p),
    )


class ShortlistLinear:
    """Some outputs of a layer: those that all slots share, and up to `capacity` more for each slot.

    The shared ones are one GEMM. A slot's own are prepacked when it is filled, and multiplied with its beams only.
    """

    def __init__(self, whole: PrepackedLinear, shared: Tensor, slots: int, capacity: int) -> None:
        self._whole, self._capacity, panel = whole, capacity, whole.kernels.build.panel
        assert capacity % panel == 0
        self._shared = size = len(shared) + -len(shared) % panel
        self._weights = PrepackedWeights(size + slots * capacity, whole.inputs, whole.dtype, panel, is_sparse=True)
        self._copy(torch.arange(len(shared)), shared)
        self._weights.biases[len(shared) : size] = -torch.inf
        self.tokens = shared[0].repeat(slots, size + capacity)  # of each column; padding repeats another column's
        self.tokens[:, : len(shared)] = shared
        self._counts = shared.new_zeros(slots)
        self._struct = _Shortlist(self._weights.layer, size, capacity, self._counts.data_ptr(), self.tokens.data_ptr())

    def assign(self, slots: Tensor, rows: Tensor, columns: Tensor, tokens: Tensor) -> None:
        """Give each of `slots` its own tokens. A token's row is an index into those, and its columns count from 0."""
        owners, columns = slots[rows], columns + self._shared
        self.tokens[owners, columns], self._counts[slots] = tokens, rows.bincount(minlength=len(slots))  # checks bounds
        self._copy(columns.add_(owners, alpha=self._capacity), tokens.contiguous())

    def _copy(self, columns: Tensor, tokens: Tensor) -> None:
        to = ctypes.byref(self._weights.layer)
        self._whole.kernels("copy_outputs", to, columns.data_ptr(), self._whole.address, tokens.data_ptr(), len(tokens))

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        """Map [len(slots), beams, inputs] to logits [len(slots), beams, columns], which are -inf for padding."""
        x, slots = self._whole.checked(x), slots.contiguous()
        y = x.new_empty(*x.shape[:2], self.tokens.size(1))
        arguments = x.data_ptr(), slots.data_ptr(), *x.shape[:2], y.data_ptr()
        self._whole.kernels("shortlist_linear", ctypes.byref(self._struct), *arguments)
        return y

    def top_k(self, x: Tensor, slots: Tensor, k: int, allowed: AllowedTokens) -> tuple[Tensor, Tensor]:
        """As `Backend.top_k` would give for these logits, but with tokens and not columns."""
        x, slots, forced = self._whole.checked(x), slots.contiguous(), allowed.forced.contiguous()
        values, tokens = x.new_empty(len(forced), k), forced.new_empty(len(forced), k)
        inputs, outputs = (x.data_ptr(), slots.data_ptr(), *x.shape[:2], k), (values.data_ptr(), tokens.data_ptr())
        rules = forced.data_ptr(), allowed.is_suppressed.data_ptr(), allowed.eos
        self._whole.kernels("shortlist_top_k", ctypes.byref(self._struct), *inputs, *rules, *outputs)
        return values, tokens
