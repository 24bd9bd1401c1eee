"""From hidden states to the vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from nmt.data.batch import Batch
from nmt.errors import UserError
from nmt.models.state import Memory
from nmt.ops.loss import softmax_loss
from nmt.ops.norm import log_softmax


class OutputHead(nn.Module, ABC):
    """A head is given the memory too, so that it may look at the source."""

    @abstractmethod
    def log_probs(self, hidden: Tensor, memory: Memory) -> Tensor:
        """[sentences, ..., width] to [sentences, ..., vocabulary] in fp32. The caller may overwrite the result."""

    @abstractmethod
    def loss(self, hidden: Tensor, memory: Memory, batch: Batch, label_smoothing: float) -> Tensor:
        """The loss of hidden [sentences, target length, width], summed over real tokens."""


class SoftmaxHead(OutputHead):
    """A linear layer and a softmax, from parameters [vocabulary, width], usually an embedding's, and [vocabulary]."""

    __packed: Callable[[Tensor], Tensor] | None = None  # mangled, since users' subclasses may have taken any name

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        if not (isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter | None)):
            raise UserError("SoftmaxHead takes nn.Parameters, such as embedding.weight: other tensors are not saved")
        self.weight, self.bias = weight, bias

    def log_probs(self, hidden: Tensor, memory: Memory) -> Tensor:
        return log_softmax(self.__packed(hidden) if self.__packed else F.linear(hidden, self.weight, self.bias))

    def _use_packed(self, layer: Callable[[Tensor], Tensor]) -> None:
        self.__packed = layer

    def loss(self, hidden: Tensor, memory: Memory, batch: Batch, label_smoothing: float) -> Tensor:
        real = hidden.flatten(0, 1).index_select(0, batch.label_positions)
        return softmax_loss(real, self.weight, batch.labels, label_smoothing, bias=self.bias, costs=batch.costs)
