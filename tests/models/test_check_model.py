"""Our models pass the checker, and each broken one fails it for the right reason."""

from dataclasses import replace

import pytest
import torch
from helpers import MODELS, SMALL_MODEL, UNIVERSAL
from memory_model import MemoryModel
from torch import nn

import nmt
from nmt.models.transformer import Transformer
from nmt.models.universal import UniversalTransformer


class Valid(Transformer):
    def __init__(self, source, target, joint):
        super().__init__(source, target, joint, **SMALL_MODEL)


class PeeksAhead(Valid):
    def decode(self, target, mask, memory):
        hidden = super().decode(target, mask, memory).hidden
        return nmt.Decoded(hidden + 0.001 * (hidden * mask[:, :, None]).roll(-1, 1) * (target != 2)[:, :, None])


class AttendsToPadding(Valid):
    def encode(self, source, mask):
        return replace(super().encode(source, torch.ones_like(mask)), mask=mask)


class MixesSentences(Valid):
    def encode(self, source, mask):
        memory = super().encode(source, mask)
        return replace(memory, states=memory.states - memory.states.mean(0))


class ReturnsItsInput(UniversalTransformer):
    """A bigram model: every step's result is thrown away."""

    def __init__(self, source, target, joint):
        super().__init__(source, target, joint, **UNIVERSAL.options())
        self.decoder.register_forward_hook(lambda stack, inputs, _: (stack.norm(inputs[0]), None))


class HasSpareLayer(Valid):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.spare = nn.Linear(2, 2)


class AlwaysDrops(Valid):
    def encode(self, source, mask):
        memory = super().encode(source, mask)
        return replace(memory, states=nn.functional.dropout(memory.states, 0.1))


class HidesRandomTensor(Valid):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        offset = torch.randn(16)
        self.decoder_norm.register_forward_hook(lambda _, inputs, output: output + offset)


class MixesUpVocabularies(Valid):
    def __init__(self, source, target, joint):
        super().__init__(source, source, joint)


class ForgetsItsPast(MemoryModel):
    def advance(self, tokens, state):
        before = state.per_beam
        hidden = super().advance(tokens, state)
        state.per_beam = before
        return hidden


class KeepsStateOutsideTheBeams(MemoryModel):
    def advance(self, tokens, state):
        state.per_beam = state.per_sentence or state.per_beam
        hidden = super().advance(tokens, state)
        state.per_sentence = dict(state.per_beam)
        return hidden


class KeepsSourceOnTheSide(Valid):
    def start(self, memory, beams):
        state = super().start(memory, beams)
        state.mine = dict(state.per_sentence)
        return state

    def advance(self, tokens, state):
        state.per_sentence = {name: tensor[: len(tokens)] for name, tensor in state.mine.items()}
        return super().advance(tokens, state)


class NeverExtends(MemoryModel):
    def advance(self, tokens, state):
        state.extend = lambda count: None
        return super().advance(tokens, state)


class NormalizesOverTime(Valid):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.norm = nn.BatchNorm1d(16)
        self.decoder_norm.register_forward_hook(lambda _, inputs, output: self.norm(output.mT).mT)


class SumsLossOverPadding(Valid):
    def decode(self, target, mask, memory):
        hidden = super().decode(target, mask, memory).hidden
        return nmt.Decoded(hidden, hidden.abs().sum())


class LogsAVector(Valid):
    def decode(self, target, mask, memory):
        return super().decode(target, mask, memory)._replace(metrics={"lengths": mask.sum(1)})


class ReturnsATensor(Valid):
    def decode(self, target, mask, memory):
        return super().decode(target, mask, memory).hidden


class AddsAnFp32Constant(MemoryModel):
    def encode(self, source, mask):
        memory = super().encode(source, mask)
        return replace(memory, states=memory.states + torch.ones(256))


class HasAPlainHead(Valid):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.head = nmt.SoftmaxHead(self.target_embedding.weight.data)


class HasOneEmbedding(MemoryModel):
    def __init__(self, source, target, joint):
        super().__init__(source, target, joint=True)


class StartsAtZero(Valid):
    """Valid, although a zero-initialized layer blocks the source at first."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        nn.init.zeros_(self.decoder[0].cross_attention.output.weight)


@pytest.mark.slow
@pytest.mark.parametrize("model", [*MODELS.values(), "universal_tiny", MemoryModel, Valid, StartsAtZero])
def test_valid_models_pass_without_advancing_the_rng(model, caplog):
    before = torch.get_rng_state()
    nmt.check_model(model)
    assert "passes every check" in caplog.text and torch.equal(before, torch.get_rng_state())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "problems"),
    [
        (PeeksAhead, ["leaks the future"]),
        (NormalizesOverTime, ["leaks the future in training mode"]),
        (SumsLossOverPadding, ["extra_loss depends on how sentences are batched"]),
        (LogsAVector, ["lengths must be a tensor with no dimensions"]),
        (ReturnsATensor, ["must return an nmt.Decoded"]),
        (AttendsToPadding, ["leaks padding"]),
        (MixesSentences, ["mixes the sentences"]),
        (ReturnsItsInput, ["ignores the source", "dead parameters"]),
        (HasSpareLayer, ["no gradient: spare.weight, spare.bias."]),
        (AlwaysDrops, ["dropout that ignores self.training"]),
        (HidesRandomTensor, ["changes when saved and loaded"]),
        (MixesUpVocabularies, ["With separate vocabularies: The head scores 61 tokens"]),
        (ForgetsItsPast, ["disagree at the second token"]),
        (KeepsStateOutsideTheBeams, ["disagree after beams are reordered"]),
        (KeepsSourceOnTheSide, ["disagree after a finished sentence leaves"]),
        (NeverExtends, ["must call state.extend"]),
    ],
)
def test_only_a_broken_models_real_problems_are_reported(model, problems):
    with pytest.raises(nmt.UserError) as raised:
        nmt.check_model(model)
    lines = str(raised.value).splitlines()[1:]
    assert len(lines) == len(problems) and all(
        problem in line for problem, line in zip(problems, lines, strict=True)
    ), lines


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (AddsAnFp32Constant, "running in bf16"),
        (HasAPlainHead, "Parameters"),
        (HasOneEmbedding, "separate vocab.*encode"),
    ],
)
def test_a_crash_is_reported_with_the_failing_stage(model, message):
    with pytest.raises(nmt.UserError, match=message):
        nmt.check_model(model)
