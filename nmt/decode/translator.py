"""The Python API for translation."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future
from dataclasses import fields
from functools import cached_property
from itertools import zip_longest
from numbers import Integral
from pathlib import Path
from threading import Lock
from typing import Any, Self, cast

from nmt.decode.config import EXTRA_OPTIONS, SearchConfig, TranslateConfig
from nmt.decode.engine.client import EngineClient, failed_future
from nmt.decode.engine.scheduler import CLOSED
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.glossary.matching import Glossary
from nmt.decode.inspection.attention import AttentionWeights, record_attention
from nmt.decode.inspection.plain_model import PlainModel
from nmt.decode.inspection.tokenizer import Tokenizer
from nmt.decode.loading import Loaded, ModelNames, load_engine
from nmt.decode.pipeline import score_stream, submit_line, translate_stream
from nmt.decode.processing.factored import label_sentences
from nmt.decode.processing.frontend import MAX_UNSPLIT_TOKENS, Frontend
from nmt.decode.processing.hypotheses import Hypothesis
from nmt.decode.processing.pairs import Pair, PairScore
from nmt.decode.request import UserProcessor
from nmt.decode.search.user_processors import check_processors
from nmt.decode.shortlist.config import ShortlistConfig
from nmt.decode.shortlist.from_text import learn_from_text
from nmt.decode.shortlist.loader import ShortlistLoader, ShortlistName
from nmt.decode.windows import full_windows
from nmt.errors import UserError, unknown
from nmt.formats.model_folder import save_model
from nmt.formats.shortlist import check_shortlist_output
from nmt.io.factors import append_factors, listed_factors
from nmt.io.glossary import glossary_from_mapping, read_glossary
from nmt.io.lines import check_line_size
from nmt.models.contract import Model
from nmt.parallel.devices import Devices

GlossarySource = str | Path | Mapping[str, str]
FactorLines = Iterable[Iterable[str]]  # the lines of each factor, or of the only one
FactorLabels = str | Sequence[str]  # one line of each factor, or of the only one

_MISSING = object()


class Translator:
    """A loaded model. Create one with `Translator.load`. It is thread-safe, and batches concurrent calls together."""

    def __init__(self, loaded: Loaded) -> None:
        self._spec, self._stored, self._device = loaded.spec, loaded.stored, loaded.device
        self._engine: EngineClient | None = loaded.engine
        self._glossary: Glossary | None = None  # cached, since a server passes the same one with every call
        self._shortlists = ShortlistLoader(loaded)
        self._plain: PlainModel | None = None
        self._lock = Lock()

    @classmethod
    def load(
        cls,
        model: ModelNames,
        *,
        devices: Devices = "auto",
        precision: str = "auto",
        allow_code: bool = False,
        average: bool = False,
    ) -> "Translator":
        """Load a model or a checkpoint. With several devices, each gets a worker process.

        A list is an ensemble, or with `average`, one model with the mean of their weights. `allow_code` allows
        importing the class that a custom model's folder names.
        """
        precision = precision.lower() if isinstance(precision, str) else precision
        TranslateConfig(precision=precision, allow_code=allow_code, average=average)  # validates them
        return cls(load_engine(model, devices, precision, allow_code, average))

    @property
    def model(self) -> Any:
        """The model in plain PyTorch and fp32, or an ensemble's `nn.ModuleList`. Translation follows changes to it."""
        with self._lock:
            if not self._engine:
                raise UserError(CLOSED)
            models = (plain := self._plain or PlainModel(self._stored, self._device)).modules
            self._plain = plain
        return models if len(models) > 1 else models[0]

    @property
    def spec(self) -> EnsembleSpec:
        """Internal: what the model's folder says of it."""
        return self._spec

    @property
    def has_matched_a_term(self) -> bool:
        """Internal: whether a term of the last glossary has been in any input."""
        return bool(self._glossary and self._glossary.has_matched)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizers = self._spec.tokenizers.in_languages(self._spec.usage.source_lang, self._spec.usage.target_lang)
        return Tokenizer(tokenizers.source, tokenizers.target)

    def attention(
        self,
        source: str,
        target: str | Sequence[int],
        source_prefix: str = "",
        factors: FactorLabels | None = None,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
    ) -> AttentionWeights:
        """Return the attention weights for a source and its target, which is text or a hypothesis's `tokens`."""
        model = self._single_model("attention")
        source, target = self._check_pair(_check_line(source, "the input", 1), target, 1)
        _, *labels = _with_labels(source, factors)
        config = SearchConfig(source_prefix=source_prefix, source_lang=source_lang, target_lang=target_lang)
        frontend = Frontend(self._spec, config, len(labels))
        tokenizers, vocabulary = frontend.tokenizers, frontend.tokenizers.target.vocabulary
        tokenizer = Tokenizer(tokenizers.source, tokenizers.target)
        line = frontend.task.preprocess(source)
        text = frontend.clean(line.text)
        source_ids = tokenizer.encode(line.prefix + text, add_eos=True)
        target_ids = tokenizer.target.encode(frontend.clean(target)) if isinstance(target, str) else list(target)
        if max(len(source_ids), len(target_ids) + 1) > (limit := self._spec.position_limit or MAX_UNSPLIT_TOKENS):
            raise UserError(f"attention takes at most {limit} tokens on each side; give one sentence")
        inputs = source_ids
        if labels:
            sentences = label_sentences(source, labels, line, [text])
            (labeled,) = tokenizers.with_labels([tokenizer.encode(line.prefix + text)], sentences)
            inputs = tokenizers.source.vocabulary.with_eos(labeled)
        weights = record_attention(model, inputs, [vocabulary.bos, *target_ids])
        pieces = tokenizer.source.pieces(source_ids), tokenizer.pieces([*target_ids, vocabulary.eos])
        return AttentionWeights(*pieces, *weights)

    def save(self, folder: str | Path) -> None:
        """Write `self.model` as a new model folder, such as after averaging checkpoints."""
        model = self._single_model("save")
        if self._plain and not self._plain.differs_only_in_weights:
            raise UserError("a model folder holds only weights; undo the other changes and hooks, or use a subclass")
        save_model(Path(folder), self._spec.members[0], model)

    def close(self) -> None:
        """Stop the engines, fail unfinished requests, and free the model. Leaving a `with` block does the same."""
        if self._engine:
            self._engine.close()
        self._engine = self._plain = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """Return the best translation of each line. It takes the search options of `nmt-translate`, such as `beam`."""
        return [hypotheses[0].text for hypotheses in self.search(lines, **options)]

    def search(
        self,
        lines: Iterable[str],
        *,
        glossary: GlossarySource | None = None,
        shortlist: ShortlistName = None,
        factors: FactorLines | None = None,
        target_prefixes: Iterable[str] | None = None,
        logits_processors: Iterable[UserProcessor] | None = None,
        **options: Any,
    ) -> Iterator[list[Hypothesis]]:
        """Yield each line's `nbest` hypotheses, best first. Lines are read lazily, so the input can be of any size."""
        rows: Iterator[tuple[str, ...]] = zip(_check_lines(lines, "the input"))
        if target_prefixes is not None:
            rows = _zip_equal(_check_lines(lines, "the input"), _check_lines(target_prefixes, "target_prefixes"))
        engine, labels = self._open_engine(), listed_factors(factors, "factors")
        frontend = self._frontend(options, glossary, shortlist, len(labels), target_prefixes is not None)
        count = len(lines) if isinstance(lines, Sized) else None
        frontend.logits_processors = check_processors(logits_processors, count, frontend.config.rounds)
        windows = translate_stream(full_windows(append_factors(rows, labels)), frontend, engine)
        return (hypotheses for window in windows for hypotheses in window)

    def submit(
        self,
        line: str,
        *,
        glossary: GlossarySource | None = None,
        shortlist: ShortlistName = None,
        factors: FactorLabels | None = None,
        logits_processors: Iterable[UserProcessor] | None = None,
        **options: Any,
    ) -> Future[list[Hypothesis]]:
        """Queue one line. The future gets its hypotheses or its error, and can be cancelled until it is done."""
        (engine := self._open_engine()).check()
        try:
            row = _with_labels(_check_line(line, "the input", 1), factors)
            frontend = self._frontend(options, glossary, shortlist, len(row) - 1)
            frontend.logits_processors = check_processors(logits_processors, 1, frontend.config.rounds)
            return submit_line(row, frontend, engine)
        except UserError as error:
            return failed_future(error)

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str | Sequence[int]],
        *,
        factors: FactorLines | None = None,
        **options: Any,
    ) -> Iterator[PairScore]:
        """Score each target given its source, by forced decoding. A target is text, or a hypothesis's `tokens`."""
        _check_iterable(targets, "the targets")
        pairs = enumerate(_zip_equal(_check_lines(sources, "the input"), targets), 1)
        checked = (self._check_pair(source, target, number) for number, (source, target) in pairs)
        extra = [name for name in EXTRA_OPTIONS if options.pop(name, None) is not None]
        labels = listed_factors(factors, "factors")
        frontend = Frontend(self._spec, _search_config(options, ["target", *extra]), len(labels))
        windows = score_stream(full_windows(append_factors(checked, labels)), frontend, self._open_engine())
        return (score for window in windows for score in window)

    def learn_shortlist(
        self,
        path: str | Path,
        sources: Iterable[str],
        targets: Iterable[str] | None = None,
        *,
        frequent: int | None = None,
        **options: Any,
    ) -> None:
        """Write a shortlist for these pairs, or without `targets`, for the model's own translations of the sources."""
        ShortlistConfig(frequent=frequent)  # validates it
        check_shortlist_output(path)
        rows: Iterator[tuple[str, ...]] = zip(_check_lines(sources, "the input"))
        if targets is not None:
            rows = _zip_equal(_check_lines(sources, "the input"), _check_lines(targets, "the targets"))
        config, engine = _search_config(options, []), self._open_engine()
        learn_from_text(rows, targets is not None, self._spec, engine, config, frequent).save(Path(path))

    def _open_engine(self) -> EngineClient:
        if plain := self._plain:
            with self._lock:
                self._engine = self._engine and (plain.engine_if_changed() or self._engine)
        if not (engine := self._engine):
            raise UserError(CLOSED)
        return engine

    def _single_model(self, method: str) -> Model:
        if len(self._stored) > 1:
            raise UserError(f"{method} needs one model, and this is an ensemble; load a member alone")
        return cast(Model, self.model)

    def _frontend(
        self,
        options: dict[str, Any],
        glossary: GlossarySource | None,
        shortlist: ShortlistName,
        factor_count: int,
        prefixes: bool = False,
    ) -> Frontend:
        config = _search_config(options, ["glossary"] * (glossary is not None) + ["target_prefixes"] * prefixes)
        frontend = Frontend(self._spec, config, factor_count)
        frontend.has_target_prefixes, frontend.shortlist = prefixes, self._shortlists.open(shortlist)
        if glossary is not None:
            frontend.use_glossary(self._load_glossary(glossary, frontend.language))
        return frontend

    def _load_glossary(self, terms: GlossarySource, language: str | None) -> Glossary:
        if not isinstance(terms, Mapping | str | os.PathLike):
            raise UserError(f"glossary takes a path, or a dict of source and target terms, not {type(terms).__name__}")
        entries = glossary_from_mapping(terms) if isinstance(terms, Mapping) else read_glossary(os.fspath(terms))
        if not (glossary := self._glossary) or glossary.cache_key != (entries, language):
            glossary = self._glossary = Glossary(entries, language)
        return glossary

    def _check_pair(self, source: str, target: Any, number: int) -> Pair:
        if not isinstance(target, list | tuple):
            return source, _check_line(target, "the targets", number)
        size = self._spec.tokenizers.target.vocabulary.size
        if not all(isinstance(token, Integral) and 0 <= int(token) < size for token in target):
            raise UserError(f"line {number} of the targets is neither text nor a list of ids below {size}")
        return source, tuple(target)


def _search_config(options: dict[str, Any], extra_options: list[str]) -> SearchConfig:
    known = [field.name for field in fields(SearchConfig)]
    if unexpected := options.keys() - known:
        raise unknown("option", min(unexpected), [*known, *EXTRA_OPTIONS, "factors"])
    config = SearchConfig(**options)
    config.check_combination(extra_options)
    return config


def _with_labels(line: str, factors: FactorLabels | None) -> tuple[str, ...]:
    """The line, and then its labels for each factor."""
    lines = [] if factors is None else factors if isinstance(factors, list | tuple) else [factors]
    (row,) = append_factors([(line,)], listed_factors([[labels] for labels in lines], "factors"))
    return row


def _check_iterable(lines: Any, name: str) -> None:
    if isinstance(lines, str):
        raise UserError("pass a list of lines, not one string: translate([text])")
    if not (isinstance(lines, Iterable) or hasattr(lines, "__getitem__")):
        raise UserError(f"{name} must be a list of lines, not {type(lines).__name__}")


def _check_lines(lines: Iterable[str], name: str) -> Iterator[str]:
    _check_iterable(lines, name)
    return (_check_line(line, name, number) for number, line in enumerate(lines, 1))


def _check_line(line: object, name: str, number: int) -> str:
    if not isinstance(line, str):
        raise UserError(f"line {number} of {name} is {type(line).__name__}, not a string")
    check_line_size(line, name, number)
    if not line.isascii() and re.search("[\ud800-\udfff]", line):
        raise UserError(f"line {number} of {name} is not valid text: it contains a lone surrogate")
    return line


def _zip_equal(lines: Iterable[str], others: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for number, row in enumerate(zip_longest(lines, others, fillvalue=_MISSING)):
        if any(part is _MISSING for part in row):
            raise UserError(f"the two lists must have the same length, but one ends after {number} lines")
        yield row
