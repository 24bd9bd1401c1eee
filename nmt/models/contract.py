"""All that the trainer and the search know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from nmt.data.batch import Batch
from nmt.models.kv_cache import CacheShape, KVCache
from nmt.models.layers.head import OutputHead
from nmt.models.state import DecodeState, Memory
from nmt.ops.cached_attention import ActiveSlots


class Decoded(NamedTuple):
    """The last two are sums over the batch's real target tokens, and the trainer divides them by that count."""

    hidden: Tensor  # [sentences, target length, width]
    extra_loss: Tensor | None = None  # the model's own cost, which is added to the head's loss
    metrics: Mapping[str, Tensor] = MappingProxyType({})  # scalars to log


class Loss(NamedTuple):
    """Sums over a batch's real target tokens."""

    total: Tensor  # what training lowers
    metrics: dict[str, Tensor]  # the head's "loss", and what the model adds


class Model(nn.Module, ABC):
    """An encoder and a causal decoder. They give hidden states, which `head` turns into losses and probabilities."""

    head: OutputHead
    # Whether a CUDA graph may stand in for `advance` and the head. They must then read no tensor on the host, make none
    # from Python's data, and run the same operations at each step. Each `per_beam` tensor must have memory of its own.
    is_capturable: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.is_capturable = vars(cls).get("is_capturable", False)  # a parent cannot vouch for what is overridden

    @property
    def supports_varlen(self) -> bool:
        """Whether a batch may be one row of sentences, with their segment ids in place of a mask. Built-ins only."""
        return False

    @abstractmethod
    def encode(self, source: Tensor, mask: Tensor) -> Memory:
        """Both are [sentences, source length]. `mask` is true at real tokens, and padding is on the right."""

    @abstractmethod
    def decode(self, target: Tensor, mask: Tensor, memory: Memory) -> Decoded:
        """Hidden states for whole targets [sentences, target length], which start with BOS."""

    def start(self, memory: Memory, beams: int) -> DecodeState:
        """The state before the first token. Override it to store what `advance` needs."""
        return DecodeState(memory, beams)

    @abstractmethod
    def advance(self, tokens: Tensor, state: DecodeState) -> Tensor:
        """Feed tokens [sentences, beams, count] and update `state`, starting with `state.extend(count)`.

        Returns [sentences, beams, count, width]: what `decode` gives at these positions.
        """

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Loss:
        memory = self.encode(batch.source, batch.source_mask)
        hidden, extra_loss, metrics = self.decode(batch.target, batch.target_mask, memory)
        loss = self.head.loss(hidden, memory, batch, label_smoothing)
        if extra_loss is None:
            return Loss(loss, {**metrics, "loss": loss})
        return Loss(loss + extra_loss, {**metrics, "loss": loss, "extra_loss": extra_loss})


class ContinuousBatchingModel(Model):
    """One that can also keep its KV cache in a pool of slots, where a new sentence enters as soon as another ends."""

    @abstractmethod
    def cache_shape(self) -> CacheShape | None:
        """None, if this model cannot after all."""

    @abstractmethod
    def new_cache(self, shape: CacheShape, backpointers: Tensor) -> KVCache: ...

    @abstractmethod
    def prefill(self, cache: KVCache, slots: Tensor, memory: Memory) -> None:
        """Put each sentence into its slot, in place of `start`. A variable-length batch has one for each token."""

    @abstractmethod
    def step(self, tokens: Tensor, cache: KVCache, slots: ActiveSlots) -> Tensor:
        """From tokens [rows, beams] to hidden states [rows, beams, width], in place of `advance`."""
