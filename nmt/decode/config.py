"""The keys of `nmt-translate`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from nmt.data.config import ENCODING_DOC
from nmt.errors import UserError
from nmt.io.input_format import COLUMNS_DOC, INPUT_FORMATS
from nmt.options import Paths, check_options, option, path_option
from nmt.parallel.config import decoding_precision_option, devices_option

_DEFAULT_BEAM = 4
BEAM_BOUND = 10_001  # one sentence's hypotheses are all in memory at once, and Linux grants any request
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "seed")
_TEXT_KEYS = ("task", "source_lang", "split_sentences", "protect")
_PAIR_KEYS = ("length_penalty", "max_input_length", "batch_tokens", "batch_size", "source_prefix", "raw", *_TEXT_KEYS)
_REWRITES = "each round would rewrite what the one before it gave"
_CONFLICTS = {
    ("draft", "sample"): "a draft is checked by greedy search",
    ("draft", "glossary"): "a draft is checked by greedy search",
    ("glossary", "sample"): "terms are placed by beam search",
    ("glossary", "rounds"): _REWRITES,
    ("rounds", "sample"): _REWRITES,
    ("rounds", "target_prefix"): _REWRITES,
    ("rounds", "target_prefixes"): _REWRITES,
    ("target_prefix", "target_prefixes"): "an output has one start",
}


@dataclass(kw_only=True)
class SearchConfig:
    """The keyword arguments of `Translator.translate`."""

    beam: int | None = option(
        None, "Hypotheses kept for a sentence; 1 is greedy. Unset: 4, or 1 with draft.", low=1, below=BEAM_BOUND
    )
    nbest: int = option(
        1, "Hypotheses returned for each line: at most beam, unless they are samples.", low=1, below=BEAM_BOUND
    )
    length_penalty: float = option(1.0, "A score is the log-probability over length to this power.", low=-10, below=10)
    max_output_length: int | None = option(None, "Most tokens in a translation. Unset: 3 x the source's + 10.", low=1)
    max_input_length: int | None = option(None, "Longer sentences are halved. Unset: the model's limit.", low=1)
    batch_tokens: int | None = option(None, "Padded source tokens encoded at a time. Unset: by the device.", low=1)
    batch_size: int | None = option(None, "Most sentences that an engine decodes at once. Unset: by the device.", low=1)
    source_prefix: str = option("", "Text put before each sentence, such as a tag. Unset: the model's sole tag.")
    task: str = option(
        "auto",
        "correct applies only the model's edits. auto: by the model and the keys.",
        choices=("auto", "translate", "correct"),
    )
    source_lang: str | None = option(
        None, "A code such as de, for splitting sentences. Unset: the model's, or else en."
    )
    split_sentences: bool | None = option(None, "Translate each sentence of a line by itself. Unset: by the model.")
    protect: str = option("", "A regular expression for more text that must come out unchanged.")
    raw: bool = option(False, "Give each line to the model untouched, and its output to you.")
    target_prefix: str = option("", "Text that each translation must start with.")
    no_repeat_ngram_size: int = option(0, "No run of this many tokens comes twice. 0 allows any.", low=0)
    sample: bool = option(False, "Draw each token at random, in place of searching for the best.")
    temperature: float = option(1.0, "With sample: below 1 is safer, and above 1 more varied.", low=0.001, below=1000)
    top_k: int = option(0, "With sample: draw among this many of the likeliest tokens. 0 is all.", low=0)
    top_p: float = option(1.0, "With sample: draw among the likeliest tokens that add up to this, in (0, 1].")
    seed: int = option(1, "With sample: the same seed and input give the same output.", low=0, below=2**63)
    draft: str = option("none", "source speeds up a corrector's greedy search.", choices=("none", "source"))
    keep_bias: float = option(0.0, "Cost of leaving the source: fewer, surer corrections.", low=-100, below=10_000)
    rounds: int = option(1, "Correct the output again until it stays as it is, up to this many times in all.", low=1)

    def __post_init__(self) -> None:
        if isinstance(self.target_prefix, list | tuple):
            raise UserError("target_prefix must be a string, which all lines get; give a list as target_prefixes")
        check_options(self)
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if self.source_lang is not None and not re.fullmatch(r"[A-Za-z]{2,3}([-_]\w+)*", self.source_lang):
            raise UserError(f"source_lang must be a language's code, such as de or pt-BR, not {self.source_lang!r}")
        self.check_combination()

    def check_combination(self, others: Iterable[str] = ()) -> None:
        """`others` are keys that are in use too, and that Python passes apart from these."""
        used = {key.name for key in fields(self) if getattr(self, key.name) != key.default}.union(others)
        if "target" in used:
            keys = {key.name for key in fields(SearchConfig)}.difference(_PAIR_KEYS) | {"glossary", "target_prefixes"}
            if idle := used & keys:
                raise UserError(f"{min(idle)} steers a search, and given pairs are scored without one; leave it out")
        for (one, other), reason in _CONFLICTS.items():
            if one in used and other in used:
                raise UserError(f"{one} and {other} cannot be combined, since {reason}; leave out one of them")
        if self.raw and (idle := {key for key in used.intersection(_TEXT_KEYS) if getattr(self, key)}):
            raise UserError(f"{min(idle)} has no effect with raw=true, which turns the text layer off; leave one out")
        if self.task == "translate" and self.rounds > 1:
            raise UserError("rounds is for correcting; leave out rounds, or task=translate")
        if not self.sample and (idle := used.intersection(_SAMPLING_KEYS)):
            raise UserError(f"{min(idle)} has no effect without sample=true; add that, or leave it out")
        if self.sample and (self.beam or 1) > 1:
            raise UserError(f"beam and sample cannot be combined; leave out beam, or ask for nbest={self.beam} samples")
        if self.draft != "none" and max(self.width, self.nbest) > 1:
            raise UserError(f"draft={self.draft} is a greedy search; leave out beam and nbest, or else draft")
        if self.nbest > self.width:
            raise UserError(f"nbest={self.nbest} needs a beam at least as wide; set beam={self.nbest}")

    @property
    def width(self) -> int:
        return self.nbest if self.sample else self.beam or (_DEFAULT_BEAM if self.draft == "none" else 1)

    @property
    def asks_for_edits(self) -> bool:
        """Whether these keys make sense only if the output is a correction of the input."""
        return self.draft != "none" or self.keep_bias != 0 or self.rounds > 1


@dataclass(kw_only=True)
class TranslateConfig(SearchConfig):
    model: Paths = path_option(
        None, "The out folder of a training run, or a pretrained model. A list, [a,b], is an ensemble. Required."
    )
    input: str = path_option("-", "Text to translate, line by line. - is standard input.")
    output: str = path_option("-", "Where translations go. - is standard output.")
    input_format: str = option(
        "auto",
        "table translates the sources of a table of pairs, and text each whole line. auto goes by the file's name.",
        choices=INPUT_FORMATS,
    )
    columns: list[Any] | None = option(None, COLUMNS_DOC)
    glossary: str | None = path_option(None, "A UTF-8 TSV or CSV file of source terms, and the targets they must get.")
    target_prefixes: str | None = path_option(None, "A file with a target_prefix for each line of the input.")
    target: str | None = path_option(None, "A file of translations to score, line by line, in place of searching.")
    format: str = option(
        "text", "jsonl adds scores, and diff and m2 show a corrector's edits.", choices=("text", "jsonl", "diff", "m2")
    )
    stats: str | None = path_option(None, "A JSON file for the counts of sentences and tokens, and the time taken.")
    encoding: str = option("utf-8", ENCODING_DOC)
    devices: Any = devices_option()
    precision: str = decoding_precision_option()
    allow_code: bool = option(False, "Let the folder of a custom model name a Python class to import.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if empty := [key for key in ("glossary", "target_prefixes", "target") if getattr(self, key) == ""]:
            raise UserError(f"{empty[0]}= names no file; give one, or leave the key out")
        if self.target and self.asks_for_edits:
            raise UserError(f"format={self.format} shows edits, and target gives scores; use format=text or jsonl")

    @property
    def asks_for_edits(self) -> bool:
        return super().asks_for_edits or self.format in ("diff", "m2")
