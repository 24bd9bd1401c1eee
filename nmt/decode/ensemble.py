"""Ensemble decoding, which averages the probabilities of several models."""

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
from nmt.text.alphabet import Alphabet
from nmt.text.languages import shared_language


@dataclass(frozen=True)
class EnsembleSpec:
    """The combined specs of the models to decode with, usually just one. Lengths are in the first one's tokens."""

    members: Sequence[ModelSpec]

    @cached_property
    def tokenizers(self) -> Tokenizers:
        return self.members[0].tokenizers.for_search()

    @cached_property
    def other_sources(self) -> list[Tokenizer]:
        """The source tokenizers of the other members, or [] if all members have the same one."""
        first, *others = (member.tokenizers.source for member in self.members)
        return others if any(other.to_bytes() != first.to_bytes() for other in others) else []

    @cached_property
    def alphabet(self) -> Alphabet:
        return Alphabet([self.tokenizers.source, *self.other_sources])

    @cached_property
    def target_tokens(self) -> dict[int, str]:
        return self.tokenizers.target.id_to_token()

    @property
    def max_input_length(self) -> int:
        return min(member.max_input_length for member in self.members)

    @property
    def position_limit(self) -> int | None:
        return min(filter(None, (member.config.position_limit for member in self.members)), default=None)

    @property
    def corrects(self) -> bool:
        return any(member.corrects for member in self.members)

    @property
    def takes_target_lang(self) -> bool:
        """Whether the model knows which languages it translates into. If not, `target_lang` is an error."""
        return bool(self.usage.target_lang or self.usage.language_tags or self.tokenizers.target.vocabulary.languages)

    @property
    def can_draft(self) -> bool:
        """Whether speculative decoding is sure to work. A custom model may not be able to rewind."""
        return self.tokenizers.joint and all(member.config.can_rewind for member in self.members)

    @cached_property
    def usage(self) -> Usage:
        """All members get the same text, so a source tag is valid only if every tagged member knows it."""
        usages = [member.usage for member in self.members]
        tagged = [one for one in usages if one.tags]
        known = dict.fromkeys(tag for one in usages for tag in (*one.tags, *one.inherited_tags))
        allowed = [tag for tag in known if all(tag in (*one.tags, *one.inherited_tags) for one in tagged)]
        tags = tuple(tag for tag in allowed if any(tag in one.tags for one in tagged))
        if tagged and not tags:
            choices = " and ".join(str(list(one.tags)) for one in tagged)
            raise UserError(f"an ensemble's members need a source tag in common, and these have {choices}")
        sources, targets = (
            [*filter(None, (getattr(one, key) for one in usages))] for key in ("source_lang", "target_lang")
        )
        if targets and not shared_language(targets) and not (allowed or self.tokenizers.target.vocabulary.languages):
            raise UserError(f"an ensemble's members need one target language, and these have {' and '.join(targets)}")
        return Usage(
            source_lang=shared_language(sources),
            target_lang=shared_language(targets),
            split_sentences=any(one.split_sentences for one in usages),
            summarises=all(one.summarises for one in usages),
            tags=tags,
            inherited_tags=tuple(tag for tag in allowed if tag not in tags),
            subwords=usages[0].subwords,
            tokenized=usages[0].tokenized,
            min_confidence=min(one.min_confidence for one in usages),
        )

    def check_factors(self) -> None:
        factors = [member.tokenizers.factors for member in self.members]
        if any(factors) and (self.other_sources or any(one != factors[0] for one in factors)):
            raise UserError("with source factors, an ensemble's members need the same labels and source tokenizer")

    def check_targets(self, names: Sequence[object]) -> None:
        def signature(target: Tokenizer) -> object:
            vocabulary = target.vocabulary
            return vocabulary.size, vocabulary.bos, vocabulary.eos, vocabulary.ends_with_language, target.id_to_token()

        for name, member in zip(names[1:], self.members[1:], strict=True):
            if signature(member.tokenizers.target) != signature(self.members[0].tokenizers.target):
                raise UserError(
                    f"an ensemble needs one target vocabulary, and {name} has another than {names[0]}; "
                    "train each member with the same data.tokenizer"
                )


@dataclass(frozen=True)
class _EnsembleMemory(Memory):
    """The first member's encoder output, plus that of every member."""

    members: Sequence[Memory] = ()


class _EnsembleState(DecodeState):
    """Forwards each operation to every member's decode state."""

    def __init__(self, members: Sequence[DecodeState]) -> None:
        self.members, self.memory = members, members[0].memory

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
        self.memory = self.members[0].memory
        return order

    def rewind(self, counts: Tensor) -> None:
        for state in self.members:
            state.rewind(counts)

    def step_tensors(self) -> list[Tensor]:
        return [tensor for state in self.members for tensor in state.step_tensors()]

    def fork(self) -> DecodeState:
        return _EnsembleState([state.fork() for state in self.members])

    def count_replay(self) -> None:
        for state in self.members:
            state.count_replay()


class _IdentityHead(OutputHead):
    def log_probs(self, hidden: Tensor, memory: Memory) -> Tensor:
        return hidden

    def loss(self, hidden: Tensor, memory: Memory, batch: Batch, label_smoothing: float) -> Tensor:
        raise UserError("an ensemble cannot be trained; train its members")


class Ensemble(Model):
    """Each member applies its own output head, so the ensemble's hidden states are already log-probabilities."""

    def __init__(self, members: Sequence[Model]) -> None:
        super().__init__()
        self.members, self.member_modules, self.head = members, nn.ModuleList(members), _IdentityHead()
        self.head.backend = members[0].head.backend
        self.is_capturable = all(member.is_capturable for member in members)  # type: ignore[misc]
        self.is_thread_safe = all(member.is_thread_safe for member in members)  # type: ignore[misc]

    def encode(self, source: Tensor, mask: Tensor, *others: tuple[Tensor, Tensor]) -> Memory:
        """`others` has (source, mask) for each member after the first, if their tokenizers differ."""
        sources = [(source, mask), *others] if others else [(source, mask)] * len(self.members)
        memories = [member.encode(*one) for member, one in zip(self.members, sources, strict=True)]
        return _EnsembleMemory(source, mask, memories[0].states, members=memories)

    def decode(self, target: Tensor, mask: Tensor, memory: Memory) -> Decoded:
        return Decoded(self.advance(target[:, None], self.start(memory, 1))[:, 0])

    def start(self, memory: Memory, beams: int) -> DecodeState:
        assert isinstance(memory, _EnsembleMemory)
        return _EnsembleState([m.start(one, beams) for m, one in zip(self.members, memory.members, strict=True)])

    def advance(self, tokens: Tensor, state: DecodeState) -> Tensor:
        assert isinstance(state, _EnsembleState)
        log_probs = [
            member.head.log_probs(member.advance(tokens, one).flatten(1, 2), one.memory)
            for member, one in zip(self.members, state.members, strict=True)
        ]
        # Subtracting the maximum avoids underflow, and is exact where the members agree.
        largest = reduce(torch.maximum, log_probs).clamp_(min=torch.finfo(torch.float32).min)
        total = reduce(Tensor.add_, (one.sub_(largest).exp_() for one in log_probs))
        return total.div_(len(log_probs)).log_().add_(largest).view(*tokens.shape, -1)
