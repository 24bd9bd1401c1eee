"""Validation: the loss, BLEU or correction scores, and a few sample translations on held-out pairs."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
from nmt.data.binarize import add_labels
from nmt.data.config import CorpusConfig
from nmt.data.corpus import Example
from nmt.data.sampler import bucket_by_length
from nmt.data.source_tags import with_tags
from nmt.data.store import Sentences
from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.decode.config import SearchConfig
from nmt.decode.engine.client import EngineClient
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.loading import build_replica, prepare_replica, start_engines
from nmt.decode.pipeline import run_job
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.hypotheses import Hypothesis
from nmt.decode.processing.lines import translate_window
from nmt.decode.replica import Replica
from nmt.decode.windows import full_windows
from nmt.formats.model_folder import ModelSpec
from nmt.io.m2 import AnnotatedSentence
from nmt.log import log
from nmt.metrics.base import References, build_metric
from nmt.metrics.config import CORRECTION_METRICS, METRICS
from nmt.models.contract import Model
from nmt.models.custom.config import CustomConfig
from nmt.models.custom.uncached import for_search
from nmt.models.weights import distinct_weights
from nmt.parallel.ranks import Ranks
from nmt.text.correction.task import CorrectionTask
from nmt.text.subwords import find_segmentation, join_subwords
from nmt.train.config import TrainConfig
from nmt.train.hooks.metric import MetricFunction, ValidMetric, call_metric
from nmt.train.threshold import tune_threshold

Result = TypeVar("Result")

THRESHOLD = "min_confidence"  # a corrector's is stored among its scores
LABELS = {"bleu": "BLEU", "precision": "precision", "recall": "recall"}
LABELS |= {name: info.label for name, info in METRICS.items()} | {THRESHOLD: THRESHOLD}
_GPU_SLOTS, _SLOT_TOKENS = 256, 128  # a slot takes about as much memory as training on that many tokens
_SIGNAL_POLL_SECONDS = 0.1
# Control characters, line breaks and bidi overrides. Joiners stay, because some scripts need them.
_CONTROL_CHARACTERS = regex.compile(r"[\p{Cc}\p{Cs}\p{Zl}\p{Zp}\u202a-\u202e\u2066-\u2069]")


def _sample_rows(pairs: Sequence[Example], count: int) -> list[int]:
    """Pick `count` evenly spaced rows among the pairs that have text on both sides."""
    rows = [row for row, pair in enumerate(pairs) if all(pair)]
    count = min(count, len(rows))
    return [rows[(2 * part + 1) * len(rows) // (2 * count)] for part in range(count)]


def sample_lines(sample: Mapping[str, str], max_chars: int | None = None) -> Iterator[str]:
    """Format each text as a labeled line, escaping characters that a terminal would act on."""
    for label, text in sample.items():
        shown = _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
        yield f"{label + ':':<11}{shown[:max_chars]}{'...' if max_chars and len(shown) > max_chars else ''}"


class ValidationResult(NamedTuple):
    loss: float  # cross-entropy per target token, without label smoothing
    bleu: float
    extra_scores: Mapping[str, float] = {}  # those of `valid_metric`, unless it is BLEU or the loss
    samples: Sequence[Mapping[str, str]] = ()  # each has a source, a reference and an output
    sets: Mapping[str, "ValidationResult"] = {}  # the results on data.valid_sets, by name

    def describe(self, metric: ValidMetric) -> str:
        return f"loss {self.loss:.3f}, {format_scores(self.scores() | metric.mark())}"

    def scores(self) -> dict[str, float]:
        return {"bleu": self.bleu, **self.extra_scores}

    def set_scores(self) -> dict[str, float]:
        """Return the scores of the extra sets, under keys such as news/bleu."""
        sets = {name: {"valid_loss": result.loss, **result.scores()} for name, result in self.sets.items()}
        return {f"{name}/{key}": value for name, scores in sets.items() for key, value in scores.items()}


class ValidSet(NamedTuple):
    key: str
    pairs: Sequence[Example]
    gold: Sequence[AnnotatedSentence] | None  # the annotators' edits, if it came from M2
    corpus: CorpusConfig  # for its tag and languages
    tokenize: str | None


def labeled_scores(entry: Mapping[str, Any], valid_set: str = "") -> dict[str, str]:
    """One set's scores as text. A user's metric has an unknown scale, so it gets significant digits."""
    prefix, custom = valid_set and f"{valid_set}/", entry.get("custom", {})
    layouts = {key: (label, ".2f") for key, label in LABELS.items()} | {key: (key, ".4g") for key in custom}
    return {label: format(entry[prefix + key], spec) for key, (label, spec) in layouts.items() if prefix + key in entry}


def format_scores(entry: Mapping[str, Any], valid_set: str = "") -> str:
    return ", ".join(f"{label} {text}" for label, text in labeled_scores(entry, valid_set).items())


class ValidationInterruptedError(Exception):
    """Raised on all ranks when one of them gets a stop signal during validation."""


def _wait_or_interrupt(future: Future[Result], signals: list[int]) -> Result:
    while not signals and not wait([future], _SIGNAL_POLL_SECONDS).done:
        pass
    if signals:
        raise ValidationInterruptedError
    return future.result()


def _frontend(spec: ModelSpec, search: SearchConfig, sources: Sequence[str], key: str) -> Frontend:
    """Sources get only the tags that the loss sees. A missing tag warns, so that it cannot end a run hours in."""
    usage = spec.usage
    tags = tuple(tag for tag in usage.tags if tag)
    if tags == usage.tags != () and not all((search.source_prefix + line).startswith(tags) for line in sources if line):
        log.warning(f"Validation sources lack a tag that the model is trained with; set {key}.tag={tags[0].strip()}")
    optional_tags = replace(usage, tags=(), inherited_tags=(*usage.inherited_tags, *tags), min_confidence=0.0)
    return Frontend(EnsembleSpec([replace(spec, usage=optional_tags)]), search, len(spec.tokenizers.factors))


class Validator:
    """The `main` set selects the best weights. The other `sets` are only reported."""

    def __init__(
        self,
        main: ValidSet,
        sets: dict[str, ValidSet],
        spec: ModelSpec,
        config: TrainConfig,
        metric: ValidMetric,
        function: MetricFunction | None,
        tokens: int,
        ranks: Ranks,
    ) -> None:
        """`function` computes `metric` if that is the user's. Only rank 0 calls it."""
        self._spec, self._ranks, self._precision = spec, ranks, config.precision
        self._valid, *extra = (
            _SetValidator(one, spec, config, metric, function, tokens, ranks) for one in (main, *sets.values())
        )
        self._sets = dict(zip(sets, extra, strict=True))

    def __call__(
        self, model: Model, ema: dict[str, Tensor], dtype: torch.dtype, signals: list[int]
    ) -> ValidationResult:
        """Score the model, with the EMA weights in place of its own if there are any."""
        ranks = self._ranks
        if buffers := {name: tensor.cpu() for name, tensor in model.named_buffers() if ranks.world_size > 1}:
            model.load_state_dict(ranks.run_on_main(lambda: buffers), strict=False)  # rank 0's are the ones saved
        replica = ranks.run_on_all(partial(self._decoding_replica, model, ema, dtype))
        result = self._valid(replica, signals)
        return result._replace(sets={name: validate(replica, signals) for name, validate in self._sets.items()})

    def _decoding_replica(self, model: Model, ema: dict[str, Tensor], dtype: torch.dtype) -> Replica:
        """Prepare the model as nmt-translate does, so that both give the same BLEU."""
        device, weights, spec = self._ranks.device, distinct_weights(model) | ema, EnsembleSpec([self._spec])
        if dtype != torch.float32 or not isinstance(self._spec.config.base, CustomConfig):
            # No CUDA graphs: a failed capture can break torch's RNG, which training needs.
            copy = for_search(self._spec.build_with(weights))
            make_replica = partial(build_replica, [copy], spec, self._precision)
            return prepare_replica([(copy, dtype, {})], device, make_replica, may_capture=False)[0]
        # A custom model may have state that a copy would lack, and in fp32 the kernels do little for it.
        model = self._spec.build_with(weights).to(device) if ema else model
        return build_replica([for_search(model)], spec, self._precision)


class _SetValidator:
    """Scores one set. The loss's batches and the lines to translate are sharded across the ranks."""

    def __init__(
        self,
        valid: ValidSet,
        spec: ModelSpec,
        config: TrainConfig,
        metric: ValidMetric,
        function: MetricFunction | None,
        batch_tokens: int,
        ranks: Ranks,
    ) -> None:
        key, pairs, self._gold, corpus, self._tokenize = valid
        prefix, (source_lang, target_lang, _) = corpus.source_prefix(), corpus.languages
        tokenizers = spec.tokenizers.in_languages(source_lang, target_lang)
        tags = spec.usage.tags
        if (
            not corpus.tag
            and len(tags) == 1
            and tags[0].startswith(prefix)
            and not any(pair[0].startswith(tags) for pair in pairs)
        ):
            prefix = tags[0]  # nmt-translate also adds a model's only tag
            corpus = replace(corpus, tag=prefix.removeprefix(corpus.languages.tag))
        self._metric, self._function, self._ranks = metric, function, ranks
        self._search = SearchConfig(beam=config.train.valid_beam, source_prefix=prefix, source_lang=source_lang)
        if tokenizers.target.vocabulary.languages:  # a language tag is in the prefix already
            self._search.target_lang = target_lang
        if config.train.micro_batch_tokens:  # the user is short of memory
            self._search.batch_tokens, self._search.batch_size = batch_tokens, max(batch_tokens // _SLOT_TOKENS, 1)
        elif ranks.device.type == "cuda":  # training needs the memory back
            self._search.batch_size = _GPU_SLOTS
        self._sources, references, *factors = zip(*pairs, strict=True)
        self._inputs = list(zip(self._sources, *factors, strict=True))
        self._subwords = spec.usage.subwords or find_segmentation(references)
        self._references = self._join_subwords(references)
        self._frontend = _frontend(spec, self._search, self._sources, key)
        self._tunes_threshold = key == "data.valid" and isinstance(self._frontend.task, CorrectionTask)
        self._samples = _sample_rows(pairs, config.train.valid_samples)

        def encode(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
            # Truncate for the loss only, so that no line needs more memory than training does.
            return [ids[: config.data.max_length] for ids in tokenizer.encode(texts)]

        examples = list(filter(all, pairs))
        sources = encode(tokenizers.source, with_tags(corpus, (example[0] for example in examples)))
        targets = encode(tokenizers.target, [example[1] for example in examples])
        self._pairs = TokenPairs(
            Sentences.from_ids(add_labels(sources, examples, prefix, tokenizers), tokenizers.source_vocabulary),
            Sentences.from_ids(targets, tokenizers.target.vocabulary),
        )
        self._rows = bucket_by_length(self._pairs, np.arange(len(self._pairs)), batch_tokens)

    def __call__(self, replica: Replica, signals: list[int]) -> ValidationResult:
        model, ranks, device = replica.model, self._ranks, self._ranks.device

        def batch_loss(rows: np.ndarray) -> float:
            if signals:
                raise ValidationInterruptedError
            return float(model(self._pairs.batch(rows, device)).metrics["loss"])

        with torch.inference_mode():
            loss = sum(ranks.map(batch_loss, self._rows)) / len(self._pairs.target.tokens)
        if not math.isfinite(loss):
            return ValidationResult(math.inf, 0.0)
        hypotheses = self._translate(replica, self._inputs, signals)
        translations = self._join_subwords([best.text for best in hypotheses])
        samples = [
            {"source": self._sources[row], "reference": self._references[row], "output": translations[row]}
            for row in self._samples
        ]
        references = References([self._references], self._join_subwords(self._sources), self._gold or ())
        bleu = build_metric("bleu", references, self._tokenize).corpus_score(translations).score
        scores = self._extra_scores(translations, references)
        if self._tunes_threshold:
            scores[THRESHOLD] = self._tune_threshold(replica, hypotheses, signals)
        return ValidationResult(loss, bleu, scores, samples)

    def _tune_threshold(self, replica: Replica, hypotheses: list[Hypothesis], signals: list[int]) -> float:
        tags = map(self._frontend.leading_tag, self._sources)
        references = [tag + reference for tag, reference in zip(tags, self._references, strict=True)]
        outputs = hypotheses, self._translate(replica, list(zip(references)), signals)
        return tune_threshold(self._sources, references, *([one.known_edits or () for one in side] for side in outputs))

    def _join_subwords(self, lines: Sequence[str]) -> list[str]:
        """Scores are of whole words, as in nmt-score."""
        return [join_subwords(line, self._subwords) if self._subwords else line for line in lines]

    def _translate(self, replica: Replica, inputs: Sequence[tuple[str, ...]], signals: list[int]) -> list[Hypothesis]:
        rank, count = self._ranks.rank, self._ranks.world_size
        shards = self._ranks.run_and_gather(lambda: self._translate_shard(replica, inputs[rank::count], signals))
        return [shards[row % count][row // count] for row in range(len(inputs))]

    def _translate_shard(
        self, replica: Replica, inputs: Sequence[tuple[str, ...]], signals: list[int]
    ) -> list[Hypothesis]:
        hypotheses = []
        with closing(EngineClient(start_engines(replica))) as engine:
            for rows in full_windows(inputs):
                job = translate_window(self._frontend, rows)
                results = run_job(job, lambda segments: _wait_or_interrupt(engine.submit(segments), signals))
                hypotheses += [best for best, *_ in results]
        return hypotheses

    def _extra_scores(self, hypotheses: list[str], references: References) -> dict[str, float]:
        name, function, texts = self._metric.name, self._function, (hypotheses, self._references, references.sources)
        if self._metric.digest:
            return {name: self._ranks.run_on_main(partial(call_metric, function, name, *texts))}
        if name in ("bleu", "loss"):
            return {}
        tokenize = None if name in CORRECTION_METRICS else self._tokenize
        return build_metric(name, references, tokenize).validation_scores(hypotheses)
