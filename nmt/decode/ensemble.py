"""Several models that decode as one. Their probabilities are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor, nn

from nmt.data.batch import Batch
from nmt.data.tokenizers.tokenizer import Tokenizer, Tokenizers
from nmt.errors import UserError
from nmt.formats.model_folder import ModelSpec
from nmt.formats.usage import Usage
from nmt.models.contract import Decoded, Model
from nmt.models.layers.head import OutputHead
from nmt.models.state import DecodeState, Memory
from nmt.ops.backend import Backend


@dataclass(frozen=True)
class EnsembleSpec:
    """What decoding needs to know of one model or more. Lengths are counted in the first one's tokens."""

    members: Sequence[ModelSpec]

    @property
    def tokenizers(self) -> Tokenizers:
        return self.members[0].tokenizers

    @property
    def other_sources(self) -> list[Tokenizer]:
        """Those of the members after the first, unless they all cut a source as it does."""
        return [member.tokenizers.source for member in self.members[1:] if not self._shares_a_source]

    @cached_property
    def _shares_a_source(self) -> bool:
        return len(self.members) == 1 or len({member.tokenizers.source.to_bytes() for member in self.members}) == 1

    @cached_property
    def target_pieces(self) -> dict[int, str]:
        return self.tokenizers.target.id_to_token()

    @property
    def max_input_length(self) -> int:
        return min(member.max_input_length for member in self.members)

    @property
    def most_positions(self) -> int | None:
        return min(filter(None, (member.config.position_limit for member in self.members)), default=None)

    @property
    def corrects(self) -> bool:
        return any(member.corrects for member in self.members)

    @cached_property
    def usage(self) -> Usage:
        """All members get the same text, so its tag must suit each one that has tags."""
        usages = [member.usage for member in self.members]
        tagged = [one for one in usages if one.tags]
        known = dict.fromkeys(tag for one in usages for tag in (*one.tags, *one.inherited_tags))
        allowed = [tag for tag in known if all(tag in (*one.tags, *one.inherited_tags) for one in tagged)]
        tags = tuple(tag for tag in allowed if any(tag in one.tags for one in tagged))
        if tagged and not tags:
            choices = " and ".join(str(list(one.tags)) for one in tagged)
            raise UserError(f"an ensemble's members need a source tag in common, and these have {choices}")
        return Usage(
            source_lang=next((one.source_lang for one in usages if one.source_lang), None),
            split_sentences=any(one.split_sentences for one in usages),
            summarises=all(one.summarises for one in usages),
            tags=tags,
            inherited_tags=tuple(tag for tag in allowed if tag not in tags),
        )

    @property
    def is_thread_safe(self) -> bool:
        return all(member.config.is_thread_safe for member in self.members)

    def check_targets(self, names: Sequence[object]) -> None:
        def meaning(target: Tokenizer) -> object:
            return target.vocabulary.size, target.vocabulary.bos, target.vocabulary.eos, target.id_to_token()

        for name, member in zip(names[1:], self.members[1:], strict=True):
            if meaning(member.tokenizers.target) != meaning(self.tokenizers.target):
                raise UserError(
                    f"an ensemble needs one target vocabulary, and {name} has another than {names[0]}; "
                    "train each member with the same data.tokenizer"
                )


@dataclass(frozen=True)
class _Memories(Memory):
    """The first member's, with everyone's."""

    members: Sequence[Memory] = ()


class _States(DecodeState):
    """Holds nothing itself: whatever the search does, it does to each member's state."""

    def __init__(self, members: Sequence[DecodeState]) -> None:
        self.members = members
        self._follow_first()

    @property
    def can_rewind(self) -> bool:
        return all(state.can_rewind for state in self.members)

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self.members)

    def use_backend(self, backend: Backend) -> None:
        for state in self.members:
            state.use_backend(backend)

    def reserve(self, positions: int) -> None:
        for state in self.members:
            state.reserve(positions)

    def reorder(self, parents: Tensor) -> None:
        for state in self.members:
            state.reorder(parents)

    def drop(self, finished: Tensor) -> Tensor:
        order, *_ = [state.drop(finished) for state in self.members]
        self._follow_first()
        return order

    def rewind(self, counts: Tensor) -> None:
        for state in self.members:
            state.rewind(counts)

    def step_tensors(self) -> list[Tensor]:
        return [tensor for state in self.members for tensor in state.step_tensors()]

    def fork(self) -> DecodeState:
        return _States([state.fork() for state in self.members])

    def count_replay(self) -> None:
        for state in self.members:
            state.count_replay()

    def _follow_first(self) -> None:
        self.memory = self.members[0].memory


class _NoHead(OutputHead):
    def log_probs(self, hidden: Tensor, memory: Memory) -> Tensor:
        return hidden

    def loss(self, hidden: Tensor, memory: Memory, batch: Batch, label_smoothing: float) -> Tensor:
        raise UserError("an ensemble cannot be trained; train its members")


class Ensemble(Model):
    """Its hidden states are log-probabilities already, since each member has a width and a head of its own."""

    def __init__(self, members: Sequence[Model]) -> None:
        super().__init__()
        self._members, self.modules_of_members, self.head = members, nn.ModuleList(members), _NoHead()
        self.head.backend = members[0].head.backend
        self.is_capturable = all(member.is_capturable for member in members)  # type: ignore[misc]

    def encode(self, source: Tensor, mask: Tensor, *others: tuple[Tensor, Tensor]) -> Memory:
        """`others` are the sources and masks of the members after the first, if they have their own."""
        sources = [(source, mask), *others] if others else [(source, mask)] * len(self._members)
        memories = [member.encode(*one) for member, one in zip(self._members, sources, strict=True)]
        return _Memories(source, mask, memories[0].states, members=memories)

    def decode(self, target: Tensor, mask: Tensor, memory: Memory) -> Decoded:
        return Decoded(self.advance(target[:, None], self.start(memory, 1))[:, 0])

    def start(self, memory: Memory, beams: int) -> DecodeState:
        assert isinstance(memory, _Memories)
        return _States([member.start(one, beams) for member, one in zip(self._members, memory.members, strict=True)])

    def advance(self, tokens: Tensor, state: DecodeState) -> Tensor:
        assert isinstance(state, _States)
        log_probs = [
            member.head.log_probs(member.advance(tokens, one).flatten(1, 2), one.memory)
            for member, one in zip(self._members, state.members, strict=True)
        ]
        # Relative to the largest, nothing underflows, and members that agree give exactly their own value.
        largest = reduce(torch.maximum, log_probs).clamp_(min=torch.finfo(torch.float32).min)
        total = reduce(Tensor.add_, (one.sub_(largest).exp_() for one in log_probs))
        return total.div_(len(log_probs)).log_().add_(largest).view(*tokens.shape, -1)
