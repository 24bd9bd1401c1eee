"""Output heads, which map hidden states to log-probabilities and losses."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nmt.data.batch import Batch
from nmt.data.tokenizers.vocabulary import token_ids
from nmt.errors import UserError
from nmt.models.layers.blocks import BackendModule, Projection
from nmt.models.layers.smoothed_logits import SmoothedLogits
from nmt.models.overrides import overrides
from nmt.models.state import Memory
from nmt.ops.backend import Linear
from nmt.ops.cpu.linear import PrepackedLinear
from nmt.ops.loss import softmax_loss
from nmt.ops.search import AllowedTokens

_LOG_ZERO = -1e9  # -inf would give NaN gradients when a label is not in the source
_CLOSED_GATE = 4.0  # a logit: 2% is copied, and the gate still gets a gradient


class OutputHead(BackendModule, ABC):
    """A head also gets the encoder's output, so that it can attend to the source."""

    @property
    def reads_memory(self) -> bool:
        """If false, the search need not keep the encoder's output for the head."""
        return True

    @property
    def kernel_output(self) -> tuple[PrepackedLinear, Tensor | None] | None:
        """The CPU kernels' layer and any scales of its input, if its softmax is all that the head computes."""
        return None

    @abstractmethod
    def log_probs(self, hidden: Tensor, memory: Memory) -> Tensor:
        """Map [sentences, ..., width] to [sentences, ..., vocabulary] in fp32. The caller may overwrite the result."""

    def top_k(self, hidden: Tensor, memory: Memory, k: int, allowed: AllowedTokens) -> tuple[Tensor, Tensor]:
        """The best log-probabilities, and their tokens. Both are [rows, k], with a row for each hidden state."""
        return self.backend.top_k(self.log_probs(hidden, memory).flatten(0, -2), k, allowed)

    def loss(self, hidden: Tensor, memory: Memory, batch: Batch, label_smoothing: float) -> Tensor:
        """The loss of hidden [sentences, target length, width], summed over real tokens."""
        log_probs = self.log_probs(hidden, memory).flatten(0, 1).index_select(0, batch.label_positions)
        losses = F.nll_loss(log_probs, batch.labels, reduction="none")
        if label_smoothing:  # over the tokens that the head can give
            is_possible = log_probs > -torch.inf
            losses = losses.lerp(-log_probs.where(is_possible, 0).sum(1) / is_possible.sum(1), label_smoothing)
        return (losses if batch.loss_weights is None else losses * batch.loss_weights).sum()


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
        return overrides(self, SoftmaxHead, "log_probs")

    @property
    def kernel_output(self) -> tuple[PrepackedLinear, Tensor | None] | None:
        output, scales = self.prepacked_output, None
        if isinstance(output, SmoothedLogits):
            scales, output = output.scales, output.layer
        is_plain = not overrides(self, SoftmaxHead, "logits", "log_probs", "top_k")
        return (output, scales) if is_plain and isinstance(output, PrepackedLinear) else None

    def logits(self, hidden: Tensor) -> Tensor:
        """Map [..., width] to [..., vocabulary]."""
        if not (output := self.prepacked_output):
            return F.linear(hidden, self.weight, self.bias)
        logits = output(hidden)
        return logits.add_((hidden @ output.mean)[..., None]) if isinstance(output, SmoothedLogits) else logits

    def _shifted_logits(self, hidden: Tensor) -> Tensor:
        """The logits up to a constant for each row, which the softmax ignores."""
        if self.prepacked_output and not overrides(self, SoftmaxHead, "logits"):
            return self.prepacked_output(hidden)
        return self.logits(hidden)

    def log_probs(self, hidden: Tensor, memory: Memory) -> Tensor:
        return self.backend.log_softmax(self._shifted_logits(hidden))

    def top_k(self, hidden: Tensor, memory: Memory, k: int, allowed: AllowedTokens) -> tuple[Tensor, Tensor]:
        if self.reads_memory:
            return super().top_k(hidden, memory, k, allowed)
        return self.backend.top_k(self._shifted_logits(hidden).flatten(0, -2), k, allowed, are_logits=True)

    def loss(self, hidden: Tensor, memory: Memory, batch: Batch, label_smoothing: float) -> Tensor:
        if overrides(self, SoftmaxHead, "logits", "log_probs"):  # which the fused loss would bypass
            return super().loss(hidden, memory, batch, label_smoothing)
        real = hidden.flatten(0, 1).index_select(0, batch.label_positions)
        return self.backend.softmax_loss(
            real, self.weight, batch.labels, label_smoothing, self.bias, batch.loss_weights
        )


class CopyHead(SoftmaxHead):
    """A head that can also point at source tokens (Zhao et al., 2019).

    P(token) = gate * softmax(token) + (1 - gate) * the attention on the token's occurrences in the source.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, source_width: int | None = None) -> None:
        """`source_width` is that of the encoder's states, if it is not the decoder's."""
        super().__init__(weight, bias)
        width, source_width = weight.size(1), source_width or weight.size(1)
        self.query = Projection(width, 2 * source_width)
        self.context = Projection(source_width, width)
        self.gate = nn.Linear(width + source_width, 1)
        with torch.no_grad():  # start by pointing at the token after the one that was just fed
            self.query.weight.mul_(0.3)
            self.query.weight[source_width:] += torch.eye(source_width, width)

    @torch.no_grad()
    def start_as_softmax(self) -> None:
        """Nearly close the copy gate, so that a pretrained model starts fine-tuning with the output that it had."""
        for weight in (self.context.weight, self.gate.weight):
            weight.zero_()
        self.gate.bias.fill_(_CLOSED_GATE)

    def log_probs(self, hidden: Tensor, memory: Memory) -> Tensor:
        queries, attention, gate = self._attend(hidden.reshape(len(hidden), -1, hidden.size(-1)), memory)
        log_probs = super().log_probs(queries, memory)
        tokens = token_ids(memory.source)  # a subclass may have built its memory from a source with factors
        if log_probs.requires_grad:  # the way below is faster, but works in place
            source = tokens[:, None].expand_as(attention)
            probs = (log_probs.exp() * gate.sigmoid()).scatter_add(2, source, attention.exp() * (-gate).sigmoid())
            return probs.clamp(min=torch.finfo(probs.dtype).tiny).log().view(*hidden.shape[:-1], -1)
        log_probs.add_(F.logsigmoid(gate))
        is_same = tokens[:, :, None] == tokens[:, None]
        copied = (attention.exp() @ is_same.float()).log() + F.logsigmoid(-gate)
        source = tokens[:, None].expand_as(copied)
        log_probs.scatter_(2, source, log_probs.gather(2, source).logaddexp(copied))
        return log_probs.view(*hidden.shape[:-1], -1)

    def loss(self, hidden: Tensor, memory: Memory, batch: Batch, label_smoothing: float) -> Tensor:
        """Label smoothing applies only to the generated distribution."""
        if overrides(self, CopyHead, "logits", "log_probs"):
            return OutputHead.loss(self, hidden, memory, batch, label_smoothing)
        real, attention, gate = (
            part.flatten(0, 1).index_select(0, batch.label_positions) for part in self._attend(hidden, memory)
        )
        is_label = token_ids(memory.source)[batch.label_positions // hidden.size(1)] == batch.labels[:, None]
        copied, gate = attention.masked_fill(~is_label, _LOG_ZERO).logsumexp(1), gate[:, 0]
        # With the gate factored out, copying adds (1 - gate) / gate times the attention to the softmax.
        weights = batch.loss_weights
        loss = softmax_loss(real, self.weight, batch.labels, label_smoothing, self.bias, weights, copied - gate)
        return loss - (F.logsigmoid(gate) * (1 if weights is None else weights)).sum()

    def _attend(self, hidden: Tensor, memory: Memory) -> tuple[Tensor, Tensor, Tensor]:
        """Return the states to generate from, the log-attention and the gate's logit, each [sentences, queries, _].

        A source position is scored by its own state and the previous one, so copying a span needs no learned positions.
        """
        if memory.source.shape != memory.mask.shape:
            raise UserError("a copy head needs a source token for each state of the memory; pad memory.source too")
        current, previous = self.query(hidden).chunk(2, dim=2)
        scores = (current @ memory.states.mT).float() + F.pad((previous @ memory.states.mT).float(), (1, -1))
        scores = scores * current.size(2) ** -0.5
        attention = scores.masked_fill(~memory.mask[:, None], _LOG_ZERO).log_softmax(2)
        context = attention.exp().to(memory.states.dtype) @ memory.states
        gate = self.gate(torch.cat([hidden, context], dim=2)).float()
        return hidden + self.context(context), attention, gate


def output_head(copy: bool, joint: bool, weight: Tensor, bias: Tensor | None, source_width: int) -> SoftmaxHead:
    if copy and not joint:
        raise UserError("model.copy=true needs one vocabulary for both sides; set model.copy=false, or use one")
    return CopyHead(weight, bias, source_width) if copy else SoftmaxHead(weight, bias)
