"""A model of your own, in one file: a decoder with a small memory that it reads and rewrites at every token.

From this file's folder:

    python memory_model.py    # check it
    nmt-train model._target_=memory_model.MemoryModel model.slots=4 data.train.path=train.tsv out=runs/memory
    nmt-translate model=runs/memory allow_code=true input=test.en
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import nmt


def attend(queries: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Queries [sentences, queries, width] over values [sentences, length, width], with their mask."""
    return F.scaled_dot_product_attention(queries, values, values, mask[:, None])


class MemoryModel(nmt.Model):
    # The first three arguments come from nmt. The others become `model.*` options.
    def __init__(
        self,
        source: nmt.Vocabulary,
        target: nmt.Vocabulary,
        joint: bool,
        width: int = 256,
        slots: int = 8,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.target_embedding = nn.Embedding(target.size, width)
        self.source_embedding = self.target_embedding if joint else nn.Embedding(source.size, width)
        for table in (self.source_embedding, self.target_embedding):
            nn.init.normal_(table.weight, std=width**-0.5)
        self.scale = width**0.5
        self.encoder = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True)
        self.slot_queries = nn.Parameter(torch.randn(slots, width))
        self.controller = nn.GRUCell(2 * width, width)
        self.instructions = nn.Linear(width, 4 * width)
        self.output = nn.Sequential(nn.Linear(3 * width, width), nn.LayerNorm(width), nn.Dropout(dropout))
        self.head = nmt.SoftmaxHead(self.target_embedding.weight)

    def encode(self, source: Tensor, mask: Tensor) -> nmt.Memory:
        x = self.source_embedding(source) * self.scale
        rates = torch.logspace(0, -3, x.size(2) // 2, device=x.device)
        angles = torch.arange(x.size(1), device=x.device)[:, None] * rates
        positions = torch.cat([angles.sin(), angles.cos()], dim=1).to(x.dtype)
        return nmt.Memory(source, mask, self.encoder(x + positions, src_key_padding_mask=~mask))

    def start(self, memory: nmt.Memory, beams: int) -> nmt.DecodeState:
        """Initialize each memory slot with its own attention summary of the source."""
        slots = attend(self.slot_queries.expand(len(memory.mask), -1, -1), memory.states, memory.mask)
        slots = slots[:, None].expand(-1, beams, -1, -1)  # [sentences, beams, slots, width]
        state = nmt.DecodeState(memory, beams)
        # The search reorders and drops what is in `per_beam` along with the beams.
        state.per_beam = {"slots": slots, "control": slots.mean(2), "output": torch.zeros_like(slots[:, :, 0])}
        return state

    def advance(self, tokens: Tensor, state: nmt.DecodeState) -> Tensor:
        """Tokens [sentences, beams, count] to hidden states [sentences, beams, count, width]."""
        state.extend(tokens.size(2))
        embedded = self.target_embedding(tokens) * self.scale
        return torch.stack([self._step(x, state) for x in embedded.unbind(2)], dim=2)

    def decode(self, target: Tensor, mask: Tensor, memory: nmt.Memory) -> nmt.Decoded:
        """A recurrent model can reuse `advance` for training, with one beam and the whole target."""
        return nmt.Decoded(self.advance(target[:, None], self.start(memory, beams=1))[:, 0])

    def _step(self, x: Tensor, state: nmt.DecodeState) -> Tensor:
        slots, control, output = (state.per_beam[name] for name in ("slots", "control", "output"))
        control = self.controller(torch.cat([x, output], dim=2).flatten(0, 1), control.flatten(0, 1)).view_as(x)
        source_query, read_key, write_key, content = self.instructions(control).chunk(4, dim=2)

        def address(key: Tensor) -> Tensor:
            return (slots @ key[..., None] / self.scale).softmax(2)  # [sentences, beams, slots, 1]

        # A sentence's beams are queries over its source, so the source is not copied for each beam.
        context = attend(source_query, state.memory.states, state.memory.mask)
        recalled = (address(read_key) * slots).sum(2)
        output = self.output(torch.cat([control, context, recalled], dim=2))
        slots = slots + address(write_key) * (content.tanh()[:, :, None] - slots)
        state.per_beam = {"slots": slots, "control": control, "output": output}
        return output


if __name__ == "__main__":
    nmt.check_model(MemoryModel)
