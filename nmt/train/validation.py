"""Scoring the model on held-out pairs.

The few validation sentences whose translations a run shows.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import regex
import torch
from torch import Tensor

from nmt.data.batch import TokenPairs
from nmt.data.sampler import bucket_by_length
from nmt.data.store import Sentences
from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.decode.config import SearchConfig
from nmt.decode.engine.client import EngineClient
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.loading import build_replica, prepare_replica, start_engines
from nmt.decode.pipeline import run_job
from nmt.decode.processing.frontend import Frontend, alphabet_of
from nmt.decode.processing.lines import translate_window
from nmt.decode.replica import Replica
from nmt.decode.windows import full_windows
from nmt.formats.model_folder import ModelSpec
from nmt.io.m2 import AnnotatedSentence
from nmt.io.pairs import Pair
from nmt.log import log
from nmt.metrics.config import CORRECTION_METRICS
from nmt.metrics.corrections import correction_scores, plain_gold
from nmt.metrics.scores import Scorer
from nmt.models.contract import Model
from nmt.models.custom.config import CustomConfig
from nmt.models.weights import distinct_weights
from nmt.parallel.ranks import Ranks
from nmt.train.config import TrainConfig

# Controls, line breaks and changes of direction. The joiners, which some scripts are spelt with, stay.
_ACTIVE = regex.compile(r"[\p{Cc}\p{Cs}\p{Zl}\p{Zp}\u202a-\u202e\u2066-\u2069]")


def spread_rows(pairs: Sequence[Pair], count: int) -> list[int]:
    """The middle rows of `count` equal parts, among the pairs with text on both sides."""
    rows = [row for row, pair in enumerate(pairs) if all(pair)]
    count = min(count, len(rows))
    return [rows[(2 * part + 1) * len(rows) // (2 * count)] for part in range(count)]


def sample_lines(sample: Mapping[str, str], longest: int | None = None) -> Iterator[str]:
    """A labelled line for each text, with escapes for the characters that would act on a display."""
    for label, text in sample.items():
        shown = _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
        yield f"{label + ':':<11}{shown[:longest]}{'...' if longest and len(shown) > longest else ''}"


Result = TypeVar("Result")

_GPU_SLOTS, _SLOT_TOKENS = 256, 128  # a slot takes about as much memory as training on that many tokens
_SECONDS_BETWEEN_CHECKS = 0.1  # for a signal
LABELS = {"bleu": "BLEU", "gleu": "GLEU", "precision": "precision", "recall": "recall", "m2": "F0.5"}


class ValidationResult(NamedTuple):
    loss: float  # cross-entropy for each target token, without smoothing
    bleu: float
    corrections: Mapping[str, float] = {}  # GLEU, or F0.5 with its precision and recall, if `valid_metric` is one
    samples: Sequence[Mapping[str, str]] = ()  # each has a source, a reference and an output
    sets: Mapping[str, "ValidationResult"] = {}  # those of data.valid_sets, by name

    def scores(self) -> dict[str, float]:
        return {"bleu": self.bleu, **self.corrections}

    def set_scores(self) -> dict[str, float]:
        """Under keys such as news/bleu."""
        sets = {name: {"valid_loss": one.loss, **one.scores()} for name, one in self.sets.items()}
        return {f"{name}/{key}": value for name, scores in sets.items() for key, value in scores.items()}


class ValidSet(NamedTuple):
    key: str
    pairs: Sequence[Pair]
    gold: Sequence[AnnotatedSentence] | None  # the annotators' edits, if it came from M2
    prefix: str  # the tag for each source
    tokenize: str | None


def describe(scores: Mapping[str, float], valid_set: str = "") -> str:
    prefix = valid_set and f"{valid_set}/"
    return ", ".join(f"{label} {scores[prefix + key]:.2f}" for key, label in LABELS.items() if prefix + key in scores)


class AbandonedError(Exception):
    """A validation was given up, on every rank, because one of them was told to stop."""


def _unless_stopped(future: Future[Result], signals: list[int]) -> Result:
    while not signals and not wait([future], _SECONDS_BETWEEN_CHECKS).done:
        pass
    if signals:
        raise AbandonedError
    return future.result()


def _frontend(spec: ModelSpec, search: SearchConfig, sources: Sequence[str], key: str) -> Frontend:
    """The sources have the tags that the loss sees, and no other. A missing one must not end a run hours in."""
    usage = spec.usage
    tags = tuple(tag for tag in usage.tags if tag)
    if tags == usage.tags != () and not all((search.source_prefix + one).startswith(tags) for one in sources if one):
        log.warning(f"Validation sources lack a tag that the model is trained with; set {key}.tag={tags[0].strip()}")
    lenient = EnsembleSpec(
        [replace(spec, usage=replace(usage, tags=(), inherited_tags=(*usage.inherited_tags, *tags)))]
    )
    return Frontend(lenient, search, alphabet_of(lenient))


class Validator:
    """`valid` picks the best weights, and the other `sets` are only scored."""

    def __init__(
        self,
        valid: ValidSet,
        sets: Mapping[str, ValidSet],
        spec: ModelSpec,
        config: TrainConfig,
        tokens: int,
        ranks: Ranks,
    ) -> None:
        self._spec, self._ranks, self._precision = spec, ranks, config.precision
        self._valid = _SetValidator(valid, spec, config, tokens, ranks)
        self._sets = {name: _SetValidator(one, spec, config, tokens, ranks) for name, one in sets.items()}

    def __call__(
        self, model: Model, means: dict[str, Tensor], dtype: torch.dtype, signals: list[int]
    ) -> ValidationResult:
        """Scores the model with `means` in place of its weights of those names."""
        ranks = self._ranks
        if buffers := {name: tensor.cpu() for name, tensor in model.named_buffers() if ranks.world_size > 1}:
            model.load_state_dict(
                ranks.run_on_main(lambda: buffers), strict=False
            )  # the first rank's are the ones saved
        replica = ranks.run_on_all(partial(self._readied, model, means, dtype))
        result = self._valid(replica, signals)
        return result._replace(sets={name: validate(replica, signals) for name, validate in self._sets.items()})

    def _readied(self, model: Model, means: dict[str, Tensor], dtype: torch.dtype) -> Replica:
        """As nmt-translate does it, so that the BLEU here is the BLEU there."""
        device, weights, spec = self._ranks.device, distinct_weights(model) | means, EnsembleSpec([self._spec])
        if dtype != torch.float32 or not isinstance(self._spec.config, CustomConfig):
            # A failed CUDA graph capture can leave torch's random generator unusable, and training needs that.
            copy = self._spec.build_with(weights)
            make_replica = partial(build_replica, [copy], spec, self._precision)
            return prepare_replica([(copy, dtype)], device, make_replica, may_capture=False)[0]
        # A custom model may have state that a copy would lack, and in fp32 the kernels do little for it.
        return build_replica([self._spec.build_with(weights).to(device) if means else model], spec, self._precision)


class _SetValidator:
    """The ranks share out the batches of the loss, and the lines to translate."""

    def __init__(self, valid: ValidSet, spec: ModelSpec, config: TrainConfig, batch_tokens: int, ranks: Ranks) -> None:
        key, pairs, self._gold, prefix, tokenize = valid
        if not prefix and len(tags := spec.usage.tags) == 1 and not any(one.startswith(tags) for one, _ in pairs):
            prefix = tags[0]  # as nmt-translate adds a sole tag
        self._metric, self._ranks = config.train.valid_metric, ranks
        self._search = SearchConfig(beam=config.train.valid_beam, source_prefix=prefix)
        if config.train.micro_batch_tokens:  # memory is short
            self._search.batch_tokens, self._search.batch_size = batch_tokens, max(batch_tokens // _SLOT_TOKENS, 1)
        elif ranks.device.type == "cuda":  # training needs the memory back
            self._search.batch_size = _GPU_SLOTS
        self._sources, self._references = zip(*pairs, strict=True)
        self._frontend = _frontend(spec, self._search, self._sources, key)
        self._sample_rows = spread_rows(pairs, config.train.valid_samples)
        self._scorer = Scorer("bleu", tokenize)

        def encode(tokenizer: Tokenizer, texts: Sequence[str]) -> Sentences:
            # Cut for the loss alone, so that no line needs more memory than training does.
            sentences = [ids[: config.data.max_length] for ids in tokenizer.encode(texts)]
            return Sentences.from_ids(sentences, tokenizer.vocabulary)

        sources, targets = zip(*((prefix + source, target) for source, target in filter(all, pairs)), strict=True)
        self._pairs = TokenPairs(encode(spec.tokenizers.source, sources), encode(spec.tokenizers.target, targets))
        self._rows = bucket_by_length(self._pairs, np.arange(len(self._pairs)), batch_tokens)

    def __call__(self, replica: Replica, signals: list[int]) -> ValidationResult:
        model, ranks, device = replica.model, self._ranks, self._ranks.device

        def shared_out(function: Callable[[Any], Result], batches: Sequence[Any]) -> list[Result]:
            def unless_stopped(batch: Any) -> Result:
                if signals:
                    raise AbandonedError
                return function(batch)

            return ranks.map(unless_stopped, batches)

        with torch.inference_mode():
            losses = shared_out(lambda rows: float(model(self._pairs.batch(rows, device)).metrics["loss"]), self._rows)
        loss = sum(losses) / len(self._pairs.target.tokens)
        if not math.isfinite(loss):
            return ValidationResult(math.inf, 0.0)
        shares = ranks.run_and_gather(
            lambda: self._translate(replica, self._sources[ranks.rank :: ranks.world_size], signals)
        )
        translations = [shares[row % ranks.world_size][row // ranks.world_size] for row in range(len(self._sources))]
        samples = [
            {"source": self._sources[row], "reference": self._references[row], "output": translations[row]}
            for row in self._sample_rows
        ]
        bleu = self._scorer(translations, [self._references]).score
        return ValidationResult(loss, bleu, self._corrections(translations), samples)

    def _translate(self, replica: Replica, sources: Sequence[str], signals: list[int]) -> list[str]:
        translations = []
        with closing(EngineClient(start_engines(replica))) as engine:
            for rows in full_windows((source,) for source in sources):
                job = translate_window(self._frontend, rows)
                results = run_job(job, lambda segments: _unless_stopped(engine.submit(segments), signals))
                translations += [best.text for best, *_ in results]
        return translations

    def _corrections(self, hypotheses: list[str]) -> dict[str, float]:
        if self._metric not in CORRECTION_METRICS:
            return {}
        pairs = zip(self._sources, self._references, strict=True)
        gold = self._gold or [plain_gold(source, [reference]) for source, reference in pairs]
        return correction_scores(self._metric, hypotheses, gold)
