"""A research idea on a pretrained baseline: a dynamic memory and an auxiliary loss, added to t5-small.

nmt-train model._target_=t5_memory.MemoryTransformer init=google-t5/t5-small data.train.path=train.tsv \\
          target_lang=de out=runs/t5_memory
nmt-translate model=runs/t5_memory allow_code=true precision=int8 input=test.en
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import nmt


class MemoryTransformer(nmt.Transformer):
    def __init__(self, *args: Any, slots: int = 8, size: int = 64, recall_cost: float = 0.1, **options: Any) -> None:
        super().__init__(*args, **options)
        self.recall_cost, width = recall_cost, self.config.width
        self.initial = nn.Linear(width, slots * size)
        self.controls = nn.Linear(width, 3 * size)
        self.output = nn.Linear(size, width, bias=False)
        self.gate = nn.Parameter(torch.zeros(width))  # at zero, the model starts as its baseline

    def decode(self, target: Tensor, mask: Tensor, memory: nmt.Memory) -> nmt.Decoded:
        hidden, errors, _ = self._recall(super().decode(target, mask, memory).hidden, self._fill(memory))
        return nmt.Decoded(hidden, extra_loss=self.recall_cost * (errors * mask).sum())

    def start(self, memory: nmt.Memory, beams: int) -> nmt.DecodeState:
        state = super().start(memory, beams)
        state.per_beam["slots"] = self._fill(memory)[:, None].repeat(1, beams, 1, 1)  # these follow their beams
        return state

    def advance(self, tokens: Tensor, state: nmt.DecodeState) -> Tensor:
        hidden, _, state.per_beam["slots"] = self._recall(super().advance(tokens, state), state.per_beam["slots"])
        return hidden

    def _fill(self, memory: nmt.Memory) -> Tensor:
        """The first slots [sentences, slots, size], from the mean of the source."""
        mean = (memory.states * memory.mask[..., None]).sum(1) / memory.mask.sum(1, keepdim=True)
        return self.initial(mean).tanh().unflatten(1, (-1, self.output.in_features))

    def _recall(self, hidden: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Read the slots and then rewrite them, at each token of hidden [..., tokens, width]."""
        controls, reads = self.controls(F.rms_norm(hidden, hidden.shape[-1:])).tanh(), []
        for control in controls.unbind(-2):
            read_key, write_key, content = control[..., None, :].chunk(3, dim=-1)
            reads.append(((slots @ read_key.mT).softmax(-2) * slots).sum(-2))
            slots = slots + (slots @ write_key.mT).softmax(-2) * (content - slots)
        read = torch.stack(reads, dim=-2)
        errors = (read - controls.chunk(3, dim=-1)[2].detach()).square().mean(-1)  # a read should predict the write
        return hidden + self.gate * self.output(read), errors, slots


if __name__ == "__main__":
    nmt.check_model(MemoryTransformer)
