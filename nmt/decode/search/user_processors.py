"""A request's `logits_processors`, each called as `processor(input_ids, scores)`, as transformers' `generate` does."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from nmt.decode.replica import Replica
from nmt.decode.request import NOT_FINITE, Segment, UserProcessor
from nmt.decode.search.logits_processors import LogitsProcessor, StepContext
from nmt.errors import UserError
from nmt.parallel.devices import is_out_of_memory

# A replica's engines are threads, and a processor need not be thread-safe.
_LOCKS: WeakKeyDictionary[Replica, Lock] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_LOCKS.clear)


class UserProcessors(LogitsProcessor):
    """Makes one call for all of a request's slots that are at the same position, so `input_ids` has no padding."""

    def __init__(self, replica: Replica, errors: dict[int, Exception]) -> None:
        """When a processor fails, its slots end, and get an entry in `errors`. Other requests go on."""
        self._replica, self._errors = replica, errors
        self._processors: dict[int, Sequence[UserProcessor]] = {}  # by slot
        self._bos: dict[int, int] = {}

    def admit(self, slots: Tensor, segments: Sequence[Segment]) -> None:
        for slot, segment in zip(slots.tolist(), segments, strict=True):
            processors = self._processors[slot] = segment.options.logits_processors
            self._bos[slot] = self._replica.prompt(segment)[0]
            if any(map(_is_per_line, processors)):  # the slot then gets calls of its own
                try:
                    self._processors[slot] = [_for_line(one, segment) for one in processors]
                except UserError as error:
                    self._errors[slot] = error

    def free(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._processors.pop(slot, None)
            self._errors.pop(slot, None)

    def __call__(self, log_probs: Tensor, context: StepContext) -> None:
        slots, is_live = context.slots.tolist(), context.is_live.cpu().numpy()
        groups = defaultdict(list)
        for row, (slot, (length,)) in enumerate(zip(slots, context.lengths.tolist(), strict=True)):
            if slot in self._errors:
                log_probs[row] = -torch.inf
            elif is_live[row, 0]:
                groups[id(self._processors[slot]), length].append(row)
        scores, upload = log_probs if context.logits is None else context.logits, self._replica.upload
        for (_, length), group in groups.items():
            # A dead beam's tokens are arbitrary, so the best beam stands in for it.
            rows, beams = upload(np.array(group)), upload(is_live[group] * np.arange(is_live.shape[1]))
            tokens = context.tokens[rows[:, None], beams, :length].flatten(0, 1)
            input_ids = torch.nn.functional.pad(tokens, (1, 0), value=self._bos[slots[group[0]]])
            try:
                processed = self._run(self._processors[slots[group[0]]], input_ids, scores[rows[:, None], beams])
            except Exception as error:
                if is_out_of_memory(error):  # the engine tries a smaller batch
                    raise
                self._errors.update((slots[row], error) for row in group)
            else:
                log_probs[rows] = processed if context.logits is None else processed.log_softmax(2)

    def _run(self, processors: Sequence[UserProcessor], input_ids: Tensor, scores: Tensor) -> Tensor:
        """`scores` is [sentences, beams, vocabulary]."""
        shape, scores = scores.shape, scores.flatten(0, 1)
        if scores.amax().isnan():
            raise UserError(NOT_FINITE)
        with _LOCKS.setdefault(self._replica, Lock()):
            for processor in processors:
                scores = _call(processor, input_ids, scores)
            if scores.amax() == torch.inf:  # some processors force a token this way
                is_forced = scores == torch.inf
                scores = scores.masked_fill(is_forced.any(1, keepdim=True), -torch.inf).masked_fill_(is_forced, 0)
        return scores.reshape(shape)


def check_processors(processors: Any, lines: int | None, rounds: int) -> tuple[UserProcessor, ...]:
    """Validate `logits_processors`, and unpack any LogitsProcessorList in it. `lines` is their number, if known."""
    if processors is None:
        return ()
    if isinstance(processors, str) or not isinstance(processors, Iterable):
        raise UserError(f"logits_processors must be a list, such as [processor], not {type(processors).__name__}")
    checked: list[UserProcessor] = []
    for one in processors:
        if type(one).__name__ == "LogitsProcessorList":
            checked += check_processors(one, lines, rounds)
            continue
        if isinstance(one, type) or not callable(one):
            raise UserError(f"logits_processors takes functions or instances to call, not {one!r:.80}")
        if _is_per_line(one) and rounds > 1:
            raise UserError(f"{_name(one)} works line by line, which rounds does not keep track of; leave out rounds")
        if lines and _encoder_rows(one) not in (None, lines):
            raise _wrong_rows(one)
        checked.append(one)
    return tuple(checked)


def _call(processor: UserProcessor, input_ids: Tensor, scores: Tensor) -> Tensor:
    shape, name = scores.shape, f"the logits processor {_name(processor)}"
    try:
        result = processor(input_ids, scores)
    except Exception as error:
        error.add_note(f"Raised by {name}, given input_ids of {[*input_ids.shape]} and scores of {[*shape]}.")
        raise
    if not isinstance(result, Tensor):
        raise UserError(f"{name} returned {type(result).__name__}; return the scores, even if they changed in place")
    if result.shape != shape or not result.is_floating_point():
        raise UserError(f"{name} returned {result.dtype} of {[*result.shape]}; return scores of {[*shape]}, as given")
    if result.amax().isnan():
        raise UserError(f"{name} returned NaN; to forbid a token, set its score to -inf")
    return result.to(scores)


def _name(processor: UserProcessor) -> str:
    return getattr(processor, "__name__", type(processor).__name__)


def _is_a(processor: UserProcessor, *classes: str) -> bool:
    """It goes by name, since nmt does not depend on transformers."""
    return any(cls.__name__.removesuffix("LogitsProcessor") in classes for cls in type(processor).__mro__)


def _is_per_line(processor: UserProcessor) -> bool:
    """These processors of transformers take a row's place in the batch to be that of its line in the input."""
    names = "PrefixConstrained", "EncoderRepetitionPenalty", "EncoderNoRepeatNGram", "SynthIDTextWatermark"
    return _is_a(processor, *names)


def _encoder_rows(processor: Any) -> int | None:
    if _is_a(processor, "EncoderRepetitionPenalty"):
        return len(processor.encoder_input_ids)
    return processor.batch_size if _is_a(processor, "EncoderNoRepeatNGram") else None


def _wrong_rows(processor: UserProcessor) -> UserError:
    rows = _encoder_rows(processor)
    return UserError(f"{_name(processor)} has {rows} row(s) of encoder_input_ids; give it one for each input line")


def _for_line(processor: UserProcessor, segment: Segment) -> UserProcessor:
    """Return a copy of a per-line processor, for a batch that has only this segment."""
    if not _is_per_line(processor):
        return processor
    line = segment.line_number - 1
    if (rows := _encoder_rows(processor)) is not None and line >= rows:
        raise _wrong_rows(processor)
    own: Any = copy.copy(processor)
    if _is_a(own, "PrefixConstrained"):
        allowed_tokens = own._prefix_allowed_tokens_fn
        own._prefix_allowed_tokens_fn = lambda _, input_ids: allowed_tokens(line, input_ids)
        own._num_beams = segment.pool_key.width
    elif _is_a(own, "EncoderRepetitionPenalty"):
        own.encoder_input_ids = own.encoder_input_ids[line : line + 1]
    elif _is_a(own, "EncoderNoRepeatNGram"):
        own.generated_ngrams, own.batch_size = [own.generated_ngrams[line]], 1
    else:
        own.state = None
    return own
