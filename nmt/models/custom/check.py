"""`check_model` finds the bugs that let a model train without an error, and then translate badly."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from nmt.data.batch import Batch, TokenPairs
from nmt.data.store import Sentences
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.errors import UserError
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.models.build import build_model
from nmt.models.contract import Decoded, Model
from nmt.models.custom.config import as_config
from nmt.models.custom.uncached import for_search
from nmt.models.layers.head import CopyHead
from nmt.models.state import Memory
from nmt.models.weights import distinct_weights, load_weights
from nmt.options import check_options

_SOURCE_LENGTHS, _TARGET_LENGTHS = (3, 12, 7, 1), (9, 4, 14, 6)
_FIRST_TOKEN, _SOURCE_SIZE, _TARGET_SIZE = 4, 61, 53
_BEAMS, _MAX_GRADIENT_BATCHES = 3, 50
_CPU = torch.device("cpu")
# Tolerances relative to the largest hidden value: for the same computation, and for one with other tensor shapes.
_TIGHT, _LOOSE = 2e-6, 1e-4


def check_model(model: Any) -> None:
    """Raise a UserError that lists a model's problems. `model` is a class, or anything that TrainConfig takes.

    The model runs on the CPU with random weights, first with a tiny joint vocabulary and then with two separate ones.
    """
    config = as_config(model)
    check_options(config)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        problems = (checker := _Checker(config, joint=True)).problems()
        if not (problems or checker.needs_joint_vocabulary):
            try:
                problems = [f"With separate vocabularies: {text}" for text in _Checker(config, joint=False).problems()]
            except UserError as error:
                raise UserError(f"with separate vocabularies, where joint is False, {error}") from error.__cause__
    if problems:
        raise UserError("the model fails its checks:" + "".join(f"\n- {problem}" for problem in problems))
    log.info("The model passes every check.")


class _Checker:
    def __init__(self, config: ModelConfig, joint: bool) -> None:
        self._target = Vocabulary(_TARGET_SIZE, pad=0, bos=2, eos=3)
        self._source = self._target if joint else replace(self._target, size=_SOURCE_SIZE)
        self._build: Callable[[], Model] = lambda: build_model(config, self._source, self._target, joint).eval()
        self._model = self._build()
        with torch.no_grad():
            for weight in self._model.parameters():  # a gate that starts at zero would hide the layers behind it
                weight.add_(torch.randn_like(weight), alpha=0.02 if weight.requires_grad else 0)
        self._pairs = self._random_pairs()
        self._batch = self._batch_of(*range(len(self._pairs)))
        self.needs_joint_vocabulary = isinstance(self._model.head, CopyHead)

    def problems(self) -> list[str]:
        with torch.no_grad():
            if problem := _run(self._check_outputs, "running encode, decode and the head"):
                return [problem]  # the other checks would report the wrong cause
            results = [
                _run(self._check_save_and_load, "being saved and loaded"),
                # A model that fails one of these three would fail the next ones too.
                _run(self._check_causality, "running in training mode")
                or _run(self._check_batch_invariance, "running a sentence alone")
                or _run(self._check_incremental_decoding, "running start and advance"),
                _run(self._check_inputs_are_used, "running other sentences"),
            ]
        with torch.enable_grad():
            results.append(_run(self._check_gradients, "giving its gradient"))
        if not any(results):
            _run(self._check_bf16, "running in bf16, where new tensors need the hidden states' dtype")
        return [problem for problem in results if problem]

    def _check_outputs(self) -> str | None:
        batch = self._batch
        if not isinstance(memory := self._model.encode(batch.source, batch.source_mask), Memory):
            return f"encode must return an nmt.Memory, not a {type(memory).__name__}."
        if not isinstance(decoded := self._model.decode(batch.target, batch.target_mask, memory), Decoded):
            return f"decode must return an nmt.Decoded, not a {type(decoded).__name__}."
        hidden, extra_loss, metrics = decoded
        if hidden.shape[:-1] != batch.target.shape:
            return f"decode gives {list(hidden.shape)} for a target of {list(batch.target.shape)}, plus the width."
        for name, value in {**metrics, **({} if extra_loss is None else {"extra_loss": extra_loss})}.items():
            if not isinstance(value, Tensor) or value.dim():
                return f"{name} must be a tensor with no dimensions: a sum over the real target tokens."
        if (size := self._model.head.log_probs(hidden, memory).size(-1)) != self._target.size:
            return f"The head scores {size} tokens, but target.size is {self._target.size}."
        if not hidden[batch.target_mask].isfinite().all():
            return "decode gives NaN or infinity. Look for a softmax whose every entry is masked."
        if _differ(hidden, self._hidden(batch), _TIGHT, batch.target_mask):
            return "It gives two results for one input in eval mode. Look for dropout that ignores self.training."
        return None

    def _check_causality(self) -> str | None:
        batch = self._batch
        for model in (self._model, self._copy().train()):
            hidden = self._hidden(batch, model)
            for position in range(1, batch.target.size(1)):
                is_past = torch.arange(batch.target.size(1)) < position
                target = _other_tokens(batch.target, batch.target_mask & ~is_past, self._target)
                changed = self._hidden(replace(batch, target=target), model)
                if _differ(hidden, changed, _TIGHT, batch.target_mask & is_past):
                    return (
                        f"It leaks the future{' in training mode' * model.training}: a later target token changes "
                        "earlier hidden states, so training will look perfect and translation will fail. Look for a "
                        "missing causal mask, or for pooling or batch norm over the target."
                    )
        return None

    def _check_batch_invariance(self) -> str | None:
        batch, hidden = self._batch, self._hidden(self._batch)
        is_other = torch.arange(len(hidden))[:, None] > 0
        source = _other_tokens(batch.source, batch.source_mask & is_other, self._source)
        target = _other_tokens(batch.target, batch.target_mask & is_other, self._target)
        changed = self._hidden(replace(batch, source=source, target=target))
        if _differ(hidden, changed, _LOOSE, batch.target_mask & ~is_other):
            return (
                "It mixes the sentences of a batch: changing one changes another's result. Look for a reshape where a "
                "transpose is needed, or a mean over the batch."
            )
        for row, real in enumerate(batch.target_mask):
            if _differ(hidden[row, real], self._hidden(self._batch_of(row))[0], _LOOSE):
                return (
                    "It leaks padding: a sentence has one result alone and another in a padded batch. Apply the mask "
                    "in every attention, pooling, convolution and backward recurrence."
                )
        alone = [self._model(self._batch_of(row)).metrics for row in range(len(hidden))]
        for name, together in self._model(batch).metrics.items():
            total = torch.stack([metrics[name] for metrics in alone]).sum()
            if not torch.isclose(together, total, rtol=1e-3, atol=1e-5):
                return f"Its {name} depends on how sentences are batched. It must be a sum over real target tokens."
        return None

    def _check_inputs_are_used(self) -> str | None:
        batch, hidden = self._batch, self._hidden(self._batch)
        changed = replace(batch, source=_other_tokens(batch.source, batch.source_mask, self._source))
        if not _differ(hidden, self._hidden(changed), _TIGHT, batch.target_mask):
            return "It ignores the source: another sentence gives the same hidden states. decode must read the memory."
        changed = replace(batch, target=_other_tokens(batch.target, batch.target_mask, self._target))
        if not _differ(hidden, self._hidden(changed), _TIGHT, batch.target_mask):
            return "It ignores the target so far: other tokens give the same hidden states."
        return None

    def _check_save_and_load(self) -> str | None:
        batch = self._batch
        if _differ(self._hidden(batch), self._hidden(batch, self._copy()), _LOOSE, batch.target_mask):
            return "It changes when saved and loaded. Make every random tensor a parameter or a registered buffer."
        return None

    @torch.no_grad()
    def _check_bf16(self) -> None:
        model, batch = self._copy(), self._batch_of(0)
        with torch.autocast("cpu", torch.bfloat16), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            model(batch)
        searched = for_search(model)
        model.to(torch.bfloat16)(batch)
        state = searched.start(model.encode(batch.source, batch.source_mask), 1)
        for position in range(2):
            model.head.log_probs(searched.advance(batch.target[:, None, position, None], state), state.memory)

    def _check_gradients(self) -> str | None:
        model = self._copy().train()
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        for _ in range(_MAX_GRADIENT_BATCHES):  # dropout or routing may skip a parameter in any one batch
            pairs = self._random_pairs()
            model(pairs.batch(np.arange(len(pairs)), _CPU)).total.backward()
            if not (dead := [name for name, weight in weights.items() if weight.grad is None or not weight.grad.any()]):
                break
        else:
            return f"It has dead parameters, which get no gradient: {', '.join(dead)}. Use, freeze or remove them."
        if nonfinite := [name for name, p in weights.items() if p.grad is not None and not p.grad.isfinite().all()]:
            return f"Its gradient is NaN or infinite for {', '.join(nonfinite)}. Look at what padded positions compute."
        return None

    def _check_incremental_decoding(self) -> str | None:
        # Apply one search operation at a time, so that the first mismatch identifies its cause.
        search = _SimulatedSearch(for_search(self._model), self._batch, self._target)
        hint = "Keep what changes in state.per_beam or state.remember, and what beams share in state.per_sentence."
        operations: list[tuple[Callable[[], None], int, str]] = [
            (lambda: None, 1, "at the first token. advance must match decode, as [sentences, beams, count, width]."),
            (lambda: None, 1, "at the second token. advance must keep what it needs of earlier ones in the state."),
            (lambda: None, 3, "when given several tokens at once. It must take them in order, as decode does."),
            (search.reorder, 1, f"after beams are reordered. {hint}"),
            (search.drop, 1, f"after a finished sentence leaves the batch. {hint}"),
            (search.rewind, 2, "after a rewind. Take positions from what state.extend returns."),
            (search.reserve, 1, "when the KV cache has unused entries, as on a GPU. Mask them with state.visible()."),
        ]
        for operation, count, when in operations:
            operation()
            if not search.advance_matches_decode(count):
                return f"It decodes differently with its cache: advance and decode disagree {when}"
            if search.state.lengths.tolist() != [search.tokens.size(2)] * len(search.tokens):
                return "advance must call state.extend(tokens.size(2)), once."
        return None

    def _random_pairs(self) -> TokenPairs:
        return TokenPairs(_sentences(_SOURCE_LENGTHS, self._source), _sentences(_TARGET_LENGTHS, self._target))

    def _batch_of(self, *rows: int) -> Batch:
        return self._pairs.batch(np.array(rows), _CPU)

    def _hidden(self, batch: Batch, model: Model | None = None) -> Tensor:
        model = model or self._model
        # Give each training pass the same dropout, and restore the buffers that it updates.
        buffers = {name: tensor.clone() for name, tensor in model.named_buffers() if model.training}
        with torch.random.fork_rng(devices=[], enabled=model.training):
            decoded = model.decode(batch.target, batch.target_mask, model.encode(batch.source, batch.source_mask))
        model.load_state_dict(buffers, strict=False)
        return decoded.hidden

    def _copy(self) -> Model:
        """Copy the model through safetensors, as nmt-translate would load it."""
        model = self._build()
        load_weights(model, load(save({name: w.contiguous() for name, w in distinct_weights(self._model).items()})))
        return model


def _run(check: Callable[[], str | None], activity: str) -> str | None:
    try:
        return check()
    except Exception as error:
        raise UserError(f"the model fails while {activity}: {type(error).__name__}: {error}") from error


class _SimulatedSearch:
    """Drives a decode state as a search would, and records each beam's tokens to compare `advance` with `decode`."""

    def __init__(self, model: Model, batch: Batch, vocabulary: Vocabulary) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._source, self._mask = batch.source, batch.source_mask
        self.state = model.start(model.encode(self._source, self._mask), _BEAMS)
        self.tokens = batch.source.new_empty(len(batch.source), _BEAMS, 0)

    def advance_matches_decode(self, count: int) -> bool:
        model = self._model
        new = torch.randint(_FIRST_TOKEN, self._vocabulary.size, (len(self.tokens), _BEAMS, count))
        if not self.tokens.size(2):
            new[:, :, 0] = self._vocabulary.bos
        self.tokens = torch.cat([self.tokens, new], dim=2)
        cached = model.advance(new, self.state)
        memory = model.encode(self._source.repeat_interleave(_BEAMS, 0), self._mask.repeat_interleave(_BEAMS, 0))
        target = self.tokens.flatten(0, 1)
        uncached = model.decode(target, torch.ones_like(target, dtype=torch.bool), memory).hidden
        return not _differ(uncached[:, -count:].unflatten(0, (-1, _BEAMS)), cached, _LOOSE)

    def reorder(self) -> None:
        parents = (torch.tensor([1, 1, 0]) + torch.arange(len(self.tokens))[:, None]) % _BEAMS
        self.state.reorder(parents)
        self.tokens = self.tokens.take_along_dim(parents[:, :, None], dim=1)

    def drop(self) -> None:
        order = self.state.drop(torch.arange(len(self.tokens)) == 0)
        self.tokens, self._source, self._mask = self.tokens[order], self._source[order], self._mask[order]

    def reserve(self) -> None:
        self.state.reserve(self.tokens.size(2) + 4)

    def rewind(self) -> None:
        if self.state.can_rewind:
            self.state.rewind(torch.full((len(self.tokens),), 2))
            self.tokens = self.tokens[:, :, :-2]


def _sentences(lengths: tuple[int, ...], vocabulary: Vocabulary) -> Sentences:
    ids = [torch.randint(_FIRST_TOKEN, vocabulary.size, (length,)).tolist() for length in lengths]
    return Sentences.from_ids(ids, vocabulary)


def _other_tokens(tokens: Tensor, where: Tensor, vocabulary: Vocabulary) -> Tensor:
    others = _FIRST_TOKEN + (tokens - _FIRST_TOKEN + 1) % (vocabulary.size - _FIRST_TOKEN)
    return torch.where(where & (tokens >= _FIRST_TOKEN), others, tokens)


def _differ(expected: Tensor, actual: Tensor, tolerance: float, where: Tensor | None = None) -> bool:
    if expected.shape != actual.shape:
        return True
    if where is not None:
        expected, actual = expected[where], actual[where]
    return not (expected - actual).abs().max() <= tolerance * expected.abs().max()  # NaN differs too
