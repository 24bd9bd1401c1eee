"""Output heads, which map hidden states to log-probabilities and losses."""

from abc import ABC, abstractmethod

from torch import Tensor, nn
from torch.nn import functional as F

from nmt.data.batch import Batch
from nmt.errors import UserError
from nmt.models.layers.blocks import BackendModule
from nmt.models.state import Memory
from nmt.ops.backend import Linear
from nmt.ops.search import Allowed


class OutputHead(BackendModule, ABC):
    """A head also gets the encoder's output, so that it can attend to the source."""

    @property
    def reads_memory(self) -> bool:
        """If false, the search need not keep the encoder's output for the head."""
        return True

    @abstractmethod
    def log_probs(self, hidden: Tensor, memory: Memory) -> Tensor:
        """Map [sentences, ..., width] to [sentences, ..., vocabulary] in fp32. The caller may overwrite the result."""

    def top_k(self, hidden: Tensor, memory: Memory, k: int, allowed: Allowed) -> tuple[Tensor, Tensor]:
        """The best log-probabilities, and their tokens. Both are [rows, k], with a row for each hidden state."""
        return self.backend.top_k(self.log_probs(hidden, memory).flatten(0, -2), k, allowed)

    @abstractmethod
    def loss(self, hidden: Tensor, memory: Memory, batch: Batch, label_smoothing: float) -> Tensor:
        """The loss of hidden [sentences, target length, width], summed over real tokens."""


class SoftmaxHead(OutputHead):
    """A linear layer and a softmax. `weight` is [vocabulary, width], usually an embedding's. `bias` is [vocabulary]."""

    prepacked_output: Linear | None = None  # set by `use_backend`

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        if not (isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter | None)):
            raise UserError("SoftmaxHead takes nn.Parameters, such as embedding.weight: other tensors are not saved")
        self.weight, self.bias = weight, bias

    @property
    def reads_memory(self) -> bool:
        return not self._is_plain_softmax

    @property
    def _is_plain_softmax(self) -> bool:
        """False if a subclass overrides `log_probs`, which the fused paths must not bypass."""
        return type(self).log_probs is SoftmaxHead.log_probs

    def logits(self, hidden: Tensor) -> Tensor:
        return self.prepacked_output(hidden) if self.prepacked_output else F.linear(hidden, self.weight, self.bias)

    def log_probs(self, hidden: Tensor, memory: Memory) -> Tensor:
        return self.backend.log_softmax(self.logits(hidden))

    def top_k(self, hidden: Tensor, memory: Memory, k: int, allowed: Allowed) -> tuple[Tensor, Tensor]:
        if not self._is_plain_softmax:
            return super().top_k(hidden, memory, k, allowed)
        return self.backend.top_k(self.logits(hidden).flatten(0, -2), k, allowed, are_logits=True)

    def loss(self, hidden: Tensor, memory: Memory, batch: Batch, label_smoothing: float) -> Tensor:
        real = hidden.flatten(0, 1).index_select(0, batch.label_positions)
        return self.backend.softmax_loss(
            real, self.weight, batch.labels, label_smoothing, self.bias, batch.loss_weights
        )
