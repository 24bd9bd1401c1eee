"""Everything that pre- and post-processing needs for one call: the task, the tokenizers and the options."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from nmt.decode.config import KEPT_KINDS, SearchConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.glossary.matching import Glossary
from nmt.decode.processing.direction import choose_direction
from nmt.decode.processing.factored import FactoredTask, check_factors
from nmt.decode.processing.segmented import SegmentedTask, check_segmented_options, reject_subwords
from nmt.decode.request import RequestOptions, UserProcessor
from nmt.decode.shortlist.selection import TokenSelector
from nmt.decode.suppressed_words import compile_words
from nmt.errors import UserError
from nmt.text.correction.kept import KeptText
from nmt.text.correction.task import CorrectionTask
from nmt.text.languages import base_language
from nmt.text.normalization import normalize
from nmt.text.preprocess import Preprocessor
from nmt.text.protected import compile_user_pattern
from nmt.text.tags import Tags
from nmt.text.tasks import RawTask, Task, TranslationTask

MAX_UNSPLIT_TOKENS = 1024  # the default max_input_length with raw=true, and for scoring pairs


class Frontend:
    """Built once per call, and shared by all its windows."""

    glossary: Glossary | None = None
    shortlist: TokenSelector | None = None
    logits_processors: tuple[UserProcessor, ...] = ()
    has_target_prefixes = False

    def __init__(self, spec: EnsembleSpec, config: SearchConfig, factor_count: int = 0) -> None:
        """`factor_count` is the number of factors that the caller gives, at the end of each row."""
        check_factors(spec, config, factor_count)
        if (config.draft == "source" or config.keep_bias) and not spec.tokenizers.joint:
            raise UserError("draft and keep_bias need a joint vocabulary, and this model has two; leave them out")
        if spec.tokenizers.are_segmented:
            check_segmented_options(spec, config)
        self.factor_count, self._is_unsplit = factor_count, config.raw or spec.tokenizers.are_segmented
        self.is_verbatim = self._is_unsplit or factor_count > 0  # the text is not normalized
        self.direction = choose_direction(spec, config)
        self.tokenizers = self.direction.tokenizers
        self.spec, self.config, self._options = spec, config, dict[str, RequestOptions]()
        target, minimum = spec.tokenizers.target, config.min_output_length
        self._min_length = minimum + len(target.vocabulary.forced_bos) if minimum else 1
        if minimum and (positions := spec.position_limit) and self._min_length >= positions:
            raise UserError(f"min_output_length does not fit in the {positions} positions that the model has; lower it")
        self.suppressed_words = compile_words(config.suppress_words or (), target, spec.members[0].usage.subwords)
        is_inferred = config.task == "auto" and (spec.corrects or config.implies_correction)
        self.corrects = config.task == "correct" or is_inferred
        self.language = base_language(config.source_lang or spec.usage.source_lang)
        self.tags = None if config.raw else self._tags()
        self.prefix = self.tags.default or "" if self.tags else self.direction.source_prefix  # for untagged lines
        self.task = self._task(self.tags) if self.tags else RawTask(self.prefix, spec.alphabet)
        if not isinstance(self.task, CorrectionTask) and (used := config.edit_options):
            cause = "raw=true" if config.raw else "segmented text or factors" if self.corrects else "task=translate"
            raise UserError(
                f"{used[0]} chooses among a corrector's edits, and does not work with {cause}; leave it out"
            )

    def use_glossary(self, glossary: Glossary) -> None:
        reject_subwords(self.spec, "glossary")
        self.glossary = glossary

    @property
    def has_constraints(self) -> bool:
        """Whether the caller asks for particular words, or for variety."""
        restricts = self.glossary or self.suppressed_words
        return bool(self.config.target_prefix or self.has_target_prefixes or self.config.sample or restricts)

    @property
    def min_confidence(self) -> float:
        """By default, no edit is dropped that the caller may have asked for."""
        asks_for_edits = self.has_constraints or self.config.keep_bias < 0 or self.config.min_output_length
        default = 0.0 if asks_for_edits else self.spec.usage.min_confidence
        return default if self.config.min_confidence is None else self.config.min_confidence

    @cached_property
    def kept_text(self) -> KeptText:
        kinds = (() if self.has_constraints else KEPT_KINDS) if self.config.keep is None else self.config.keep
        return KeptText(kinds, self.config.keep_words or (), self.language)

    @cached_property
    def _may_draft(self) -> bool:
        is_greedy = max(self.config.beam or 1, self.config.nbest) == 1
        is_default = self.config.draft == "auto" and is_greedy and self.corrects and not self.has_constraints
        return self.spec.can_draft and (is_default or self.config.draft == "source")

    def _tags(self) -> Tags:
        prefix, usage = self.direction.source_prefix, self.spec.usage
        flags = {"is_pretrained": self.spec.tokenizers.are_imported, "corrects": self.corrects}
        may_be_tag = (lambda _: False) if self._is_unsplit else self.spec.alphabet.is_one_token
        return Tags(prefix, usage.tags, usage.inherited_tags, may_be_tag, **flags)

    def _task(self, tags: Tags) -> Task:
        if self.spec.tokenizers.are_segmented:
            return SegmentedTask(self.spec, tags, self._round_trip, self.corrects)
        config, usage = self.config, self.spec.usage
        # A published corrector may keep the config of the summarizer that it was fine-tuned from.
        splits = usage.split_sentences or (self.corrects and all(one.is_huggingface for one in self.spec.members))
        preprocessor = Preprocessor(
            self.spec.alphabet,
            tags,
            language=self.language,
            splits=splits if config.split_sentences is None else config.split_sentences,
            splits_summaries=bool(config.split_sentences),
            summarizes=usage.summarises and not self.corrects,
            corrects=self.corrects,
            user_pattern=compile_user_pattern(config.protect),
        )
        if self.factor_count:
            return FactoredTask(self.spec, preprocessor, self._round_trip)
        if self.corrects:
            return CorrectionTask(preprocessor, self._round_trip, config.tokenized, usage.tokenized)
        return TranslationTask(preprocessor)

    def _round_trip(self, text: str) -> str:
        """Encode and decode. With a joint vocabulary the model copies source ids; otherwise it has the target's."""
        tokenizer = self.spec.tokenizers.source if self.spec.tokenizers.joint else self.spec.tokenizers.target
        return tokenizer.decode(tokenizer.encode([text]))[0]

    def clean(self, text: str) -> str:
        """Prepare a text that goes to the model whole, and without placeholders."""
        return (text if self.is_verbatim else normalize(text)).strip()

    def leading_tag(self, line: str) -> str:
        return line[: self.tags.split(line)[1]] if self.tags else ""

    def prefix_of(self, line: str) -> str:
        return self.tags.split(line)[0] or "" if self.tags else self.prefix

    def options(self, prefix: str) -> RequestOptions:
        """Return the options for sentences that have this source prefix."""
        if not (options := self._options.get(prefix)):
            spec, source = self.spec, self.tokenizers.source
            options = self._options[prefix] = RequestOptions(
                replace(self.config, beam=1) if self._may_draft else self.config,
                source_bos_length=len(source.vocabulary.forced_bos),
                target_bos_length=len(spec.tokenizers.target.vocabulary.forced_bos),
                source_prefix_length=len(source.encode([prefix.rstrip()])[0]),
                language=self.direction.target_token,
                position_limit=spec.position_limit,
                min_length=self._min_length,
                logits_processors=self.logits_processors,
                suppressed_words=self.suppressed_words,
                shortlist=self.shortlist.shared if self.shortlist else None,
                may_draft=self._may_draft,
            )
        return options

    def source_limit(self, prefix: str) -> int:
        """Return the maximum number of tokens in a source, including its prefix."""
        options, default = self.options(prefix), MAX_UNSPLIT_TOKENS if self._is_unsplit else self.spec.max_input_length
        limit = (self.config.max_input_length or default) + options.source_prefix_length
        if positions := options.position_limit:
            limit = min(limit, positions - 1)
            if limit <= options.source_prefix_length:
                raise UserError(f"source_prefix fills all {positions} positions that the model has; shorten it")
        return limit

    def fits(self, prefix: str, text: str) -> bool:
        return len(self.tokenizers.source.encode([prefix + text])[0]) <= self.source_limit(prefix)

    def other_sources(self, texts: Sequence[str]) -> Sequence[tuple[list[int], ...]]:
        """Return each text's ids for an ensemble's other members, if they tokenize differently."""
        if not (tokenizers := self.direction.other_sources):
            return [()] * len(texts)
        return list(zip(*(tokenizer.encode(texts) for tokenizer in tokenizers), strict=True))
