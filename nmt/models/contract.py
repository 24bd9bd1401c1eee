"""The model interface, which is all that the trainer and the search depend on."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from nmt.data.batch import Batch
from nmt.models.kv_cache import CacheShape, KVCache
from nmt.models.layers.head import OutputHead
from nmt.models.state import DecodeState, Memory
from nmt.ops.cached_attention import ActiveSlots


class Decoded(NamedTuple):
    """The result of `decode`. `extra_loss` and `metrics` are sums over the real target tokens, not means."""

    hidden: Tensor  # [sentences, target length, width]
    extra_loss: Tensor | None = None  # an auxiliary loss, which is added to the head's loss
    metrics: Mapping[str, Tensor] = MappingProxyType({})  # scalars to log


class Loss(NamedTuple):
    """Sums over a batch's real target tokens."""

    total: Tensor  # the training objective
    metrics: dict[str, Tensor]  # the head's "loss", and what the model adds


class Model(nn.Module, ABC):
    """An encoder and a causal decoder. They return hidden states, which `head` turns into losses and log-probs."""

    head: OutputHead
    # Whether `advance` and the head may be captured in a CUDA graph. They must then never sync or copy from the host,
    # and must run the same operations at each step. No `per_beam` tensor may share memory with another tensor.
    is_capturable: ClassVar[bool] = False
    is_thread_safe: ClassVar[bool] = False  # whether several engines may decode with one instance at once

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("is_capturable", "is_thread_safe"):  # not inherited, since an override may break them
            setattr(cls, name, vars(cls).get(name, False))

    @property
    def supports_varlen(self) -> bool:
        """Whether the model takes a variable-length batch: one unpadded row, with sentence ids as its mask."""
        return False

    @property
    def supports_trees(self) -> bool:
        """Whether `advance` takes a `TreeState`."""
        return False

    @abstractmethod
    def encode(self, source: Tensor, mask: Tensor) -> Memory:
        """Both are [sentences, source length]. `mask` is true at real tokens, and padding is on the right."""

    @abstractmethod
    def decode(self, target: Tensor, mask: Tensor, memory: Memory) -> Decoded:
        """Run the decoder on whole targets [sentences, target length], which start with BOS (teacher forcing)."""

    def start(self, memory: Memory, beams: int) -> DecodeState:
        """Return the state before the first token. Override it to store what `advance` needs."""
        return DecodeState(memory, beams)

    def advance(self, tokens: Tensor, state: DecodeState) -> Tensor:
        """Decode incrementally: feed tokens [sentences, beams, count], and update `state`.

        Call `state.extend(count)` first. Return [sentences, beams, count, width], as `decode` would at these positions.
        This default has no KV cache. It runs `decode` on each beam's whole prefix, at every step.
        """
        positions = state.extend(tokens.size(2)).repeat_interleave(state.beams, 0)
        target = state.prefixes(tokens).flatten(0, 1)
        mask = torch.arange(target.size(1), device=target.device) <= positions[:, -1:]
        memory = state.memory.map(lambda tensor: tensor.repeat_interleave(state.beams, 0))
        hidden = self.decode(target, mask, memory).hidden
        return hidden.take_along_dim(positions[:, :, None], dim=1).view(*tokens.shape, -1)

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Loss:
        memory = self.encode(batch.source, batch.source_mask)
        hidden, extra_loss, metrics = self.decode(batch.target, batch.target_mask, memory)
        loss = self.head.loss(hidden, memory, batch, label_smoothing)
        if extra_loss is None:
            return Loss(loss, {**metrics, "loss": loss})
        return Loss(loss + extra_loss, {**metrics, "loss": loss, "extra_loss": extra_loss})


class ContinuousBatchingModel(Model):
    """A model that can also decode from a preallocated `KVCache`, with one sentence in each slot."""

    @property
    def has_custom_encoder(self) -> bool:
        """Whether `encode` runs a user's code. Its memory may then be of another length than the source."""
        return False

    @abstractmethod
    def cache_shape(self) -> CacheShape | None:
        """None if this instance cannot use a `KVCache`, and must run in fixed batches."""

    @abstractmethod
    def new_cache(self, shape: CacheShape, backpointers: Tensor) -> KVCache: ...

    @abstractmethod
    def prefill(self, cache: KVCache, slots: Tensor, memory: Memory) -> None:
        """Like `start`: put each sentence into its slot. For a variable-length batch, `slots` is per token."""

    @abstractmethod
    def step(self, tokens: Tensor, cache: KVCache, slots: ActiveSlots) -> Tensor:
        """Like `advance`: map tokens [rows, beams] to hidden states [rows, beams, width]."""


def batches_continuously(model: Model) -> bool:
    """If so, its steps run only nmt's own code, which is thread-safe and can be captured in a CUDA graph."""
    return isinstance(model, ContinuousBatchingModel) and model.cache_shape() is not None
