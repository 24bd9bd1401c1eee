"""Scoring the model on held-out pairs, and knowing when it has stopped improving."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from nmt.data.batch import TokenPairs
from nmt.data.buckets import bucket_pairs
from nmt.data.corpus import Pair
from nmt.data.m2 import Annotated, annotate
from nmt.data.store import Sentences
from nmt.data.tokenizer import Tokenizer
from nmt.decode.config import SearchConfig
from nmt.decode.frontend import Frontend, alphabet_of
from nmt.decode.lines import Lines
from nmt.decode.replica import Replica
from nmt.decode.windows import full_windows
from nmt.decode.workers import Workers, ready_to_decode, replica_of, start_engines
from nmt.log import log
from nmt.metrics.config import CORRECTION_METRICS
from nmt.metrics.gleu import gleu
from nmt.metrics.maxmatch import is_within_limit, max_match
from nmt.metrics.scores import Scorer
from nmt.models.contract import Model
from nmt.models.custom import CustomConfig
from nmt.models.ensemble import EnsembleSpec
from nmt.models.folder import ModelSpec
from nmt.models.weights import distinct_weights
from nmt.parallel.ranks import Ranks
from nmt.train.config import LoopConfig, TrainConfig
from nmt.train.samples import spread_rows

Result = TypeVar("Result")

_GPU_SLOTS, _SLOT_TOKENS = 256, 128  # a slot takes about as much memory as training on that many tokens
_SECONDS_BETWEEN_CHECKS = 0.1  # for a signal
_FEWEST_STEPS_APART, _MOST_STEPS_APART = 200, 5000
LABELS = {"bleu": "BLEU", "gleu": "GLEU", "precision": "precision", "recall": "recall", "m2": "F0.5"}


class Validation(NamedTuple):
    loss: float  # cross-entropy for each target token, without smoothing
    bleu: float
    corrections: Mapping[str, float] = {}  # GLEU, or F0.5 with its precision and recall, if `valid_metric` is one
    samples: Sequence[Mapping[str, str]] = ()  # each has a source, a reference and an output

    def scores(self) -> dict[str, float]:
        return {"bleu": self.bleu, **self.corrections}


def describe(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{label} {scores[name]:.2f}" for name, label in LABELS.items() if name in scores)


class AbandonedError(Exception):
    """A validation was given up, on every rank, because one of them was told to stop."""


def _unless_stopped(future: Future[Result], signals: list[int]) -> Result:
    while not signals and not wait([future], _SECONDS_BETWEEN_CHECKS).done:
        pass
    if signals:
        raise AbandonedError
    return future.result()


def _frontend(spec: ModelSpec, search: SearchConfig, sources: Sequence[str]) -> Frontend:
    """The sources have the tags that the loss sees, and no other. A missing one must not end a run hours in."""
    usage = spec.usage
    tags = tuple(tag for tag in usage.tags if tag)
    if tags == usage.tags != () and not all((search.source_prefix + one).startswith(tags) for one in sources if one):
        log.warning(
            f"Validation sources lack a tag that the model is trained with; set data.valid.tag={tags[0].strip()}"
        )
    lenient = EnsembleSpec(
        [replace(spec, usage=replace(usage, tags=(), inherited_tags=(*usage.inherited_tags, *tags)))]
    )
    return Frontend(lenient, search, alphabet_of(lenient))


class Validator:
    """The ranks share out the batches of the loss, and the lines to translate."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        spec: ModelSpec,
        config: TrainConfig,
        batch_tokens: int,
        ranks: Ranks,
        gold: Sequence[Annotated] | None = None,
    ) -> None:
        self._metric, self._gold = config.train.valid_metric, gold
        self._spec, self._ranks, self._precision = spec, ranks, config.precision
        prefix = config.data.valid_corpus().source_prefix()
        self._search = SearchConfig(beam=config.train.valid_beam, source_prefix=prefix)
        if config.train.micro_batch_tokens:  # memory is short
            self._search.batch_tokens, self._search.batch_size = batch_tokens, max(batch_tokens // _SLOT_TOKENS, 1)
        elif ranks.device.type == "cuda":  # training needs the memory back
            self._search.batch_size = _GPU_SLOTS
        self._sources, self._references = zip(*pairs, strict=True)
        self._frontend = _frontend(spec, self._search, self._sources)
        self._sample_rows = spread_rows(pairs, config.train.valid_samples)
        self._scorer = Scorer("bleu", config.train.valid_tokenize)

        def encode(tokenizer: Tokenizer, texts: Sequence[str]) -> Sentences:
            # Cut for the loss alone, so that no line needs more memory than training does.
            sentences = [ids[: config.data.max_length] for ids in tokenizer.encode(texts)]
            return Sentences.from_ids(sentences, tokenizer.vocabulary)

        sources, targets = zip(*((prefix + source, target) for source, target in filter(all, pairs)), strict=True)
        self._pairs = TokenPairs(encode(spec.tokenizers.source, sources), encode(spec.tokenizers.target, targets))
        self._rows = bucket_pairs(self._pairs, np.arange(len(self._pairs)), batch_tokens)

    def __call__(self, model: Model, means: dict[str, Tensor], dtype: torch.dtype, signals: list[int]) -> Validation:
        """Scores the model with `means` in place of its weights of those names."""
        ranks, device = self._ranks, self._ranks.device

        def shared_out(function: Callable[[Any], Result], batches: Sequence[Any]) -> list[Result]:
            def unless_stopped(batch: Any) -> Result:
                if signals:
                    raise AbandonedError
                return function(batch)

            return ranks.map(unless_stopped, batches)

        if buffers := {name: tensor.cpu() for name, tensor in model.named_buffers() if ranks.count > 1}:
            model.load_state_dict(ranks.once(lambda: buffers), strict=False)  # the first rank's are the ones saved
        replica = ranks.each_for_itself(partial(self._readied, model, means, dtype))
        model = replica.model
        with torch.inference_mode():
            losses = shared_out(lambda rows: float(model(self._pairs.batch(rows, device)).metrics["loss"]), self._rows)
        loss = sum(losses) / len(self._pairs.target.tokens)
        if not math.isfinite(loss):
            return Validation(math.inf, 0.0)
        shares = ranks.each(lambda: self._translate(replica, self._sources[ranks.index :: ranks.count], signals))
        translations = [shares[row % ranks.count][row // ranks.count] for row in range(len(self._sources))]
        samples = [
            {"source": self._sources[row], "reference": self._references[row], "output": translations[row]}
            for row in self._sample_rows
        ]
        bleu = self._scorer(translations, [self._references]).score
        return Validation(loss, bleu, self._corrections(translations), samples)

    def _readied(self, model: Model, means: dict[str, Tensor], dtype: torch.dtype) -> Replica:
        """As nmt-translate does it, so that the BLEU here is the BLEU there."""
        device, weights, spec = self._ranks.device, distinct_weights(model) | means, EnsembleSpec([self._spec])
        if dtype != torch.float32 or not isinstance(self._spec.config, CustomConfig):
            # A failed CUDA graph capture can leave torch's random generator unusable, and training needs that.
            copy = self._spec.build_with(weights)
            make_replica = partial(replica_of, [copy], spec, self._precision)
            return ready_to_decode([(copy, dtype)], device, make_replica, may_capture=False)[0]
        # A custom model may have state that a copy would lack, and in fp32 the kernels do little for it.
        return replica_of([self._spec.build_with(weights).to(device) if means else model], spec, self._precision)

    def _translate(self, replica: Replica, sources: Sequence[str], signals: list[int]) -> list[str]:
        translations = []
        with closing(Workers(start_engines(replica))) as workers:
            for rows in full_windows((source,) for source in sources):
                lines = Lines(self._frontend, rows)
                while lines.receive(_unless_stopped(workers.submit(lines.segments), signals)):
                    pass
                translations += [best.text for best, *_ in lines.results()]
        return translations

    def _corrections(self, hypotheses: list[str]) -> dict[str, float]:
        if self._metric not in CORRECTION_METRICS:
            return {}
        pairs = zip(self._sources, self._references, strict=True)
        gold = self._gold or [annotate(source, [reference]) for source, reference in pairs]
        if self._metric == "gleu":
            return {"gleu": gleu(hypotheses, self._sources, [sentence.corrected() for sentence in gold]).score}
        rows = [row for row, sentence in enumerate(gold) if is_within_limit(sentence.source, hypotheses[row])]
        if len(rows) < len(gold):
            log.warning(f"F0.5 leaves out {len(gold) - len(rows)} validation sentences that are too long for it.")
        result = max_match([hypotheses[row] for row in rows], [gold[row] for row in rows])
        return {"precision": result.precision, "recall": result.recall, "m2": result.score}


class Standings:
    """The validations so far: when the next is due, which was best, and whether patience has run out."""

    def __init__(self, config: LoopConfig) -> None:
        self._config = config
        self._history: list[dict[str, float]] = []

    def is_due(self, step: int, epochs: float) -> bool:
        if self._config.valid_every:
            return step % self._config.valid_every == 0
        last = self._history[-1] if self._history else {"step": 0, "epochs": 0}
        steps_apart = step - last["step"]
        has_ended_epoch = int(epochs) > int(last["epochs"])
        return steps_apart >= (_FEWEST_STEPS_APART if has_ended_epoch else _MOST_STEPS_APART)

    def add(self, step: int, epochs: float, result: Validation) -> bool:
        """Returns whether this is the best so far. A tie, as at the start of a run, is settled by the loss."""
        entry = {"step": step, "epochs": epochs, "loss": result.loss, **result.scores()}
        entry["is_best"] = is_best = self.best is None or self._beats(entry, self.best)
        self._history.append(entry)
        return is_best

    def _beats(self, entry: dict[str, float], best: dict[str, float]) -> bool:
        metric = self._config.valid_metric  # the best lacks it if it was changed when the run resumed
        if metric != "loss" and metric in best and entry[metric] != best[metric]:
            return entry[metric] > best[metric]
        return entry["loss"] < best["loss"]

    @property
    def best(self) -> dict[str, float] | None:
        """The validation whose weights are in the model folder."""
        return next((entry for entry in reversed(self._history) if entry["is_best"]), None)

    def has_seen(self, step: int) -> bool:
        return any(entry["step"] == step for entry in self._history)

    @property
    def is_out_of_patience(self) -> bool:
        patience = self._config.patience
        return 0 < patience < len(self._history) and not any(entry["is_best"] for entry in self._history[-patience:])

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = state["history"]
