"""The options of `nmt-translate`."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, fields
from typing import Any

from nmt.data.config import COLUMNS_DOC, ENCODING_DOC, INPUT_FORMATS
from nmt.errors import UserError
from nmt.options import Paths, check_options, option, path_option
from nmt.parallel.config import decoding_precision_option, devices_option

EXTRA_OPTIONS = (
    "glossary",
    "shortlist",
    "target_prefixes",
    "logits_processors",
)  # of a search, but not in SearchConfig
DOCUMENT_FORMATS = ("html", "markdown", "srt", "vtt", "po", "xliff", "json")
KEPT_KINDS = ("names", "numbers", "quotations", "code")
_DEFAULT_BEAM = 4
BEAM_BOUND = 10_001  # a sentence's beams are all in memory at once, and Linux overcommits instead of failing
_MIN_LENGTH_BOUND = 10_001  # the KV cache is allocated for that length up front
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "seed")
_TEXT_OPTIONS = ("task", "split_sentences", "protect")
_SCORING_OPTIONS = (
    "length_penalty",
    "max_input_length",
    "batch_tokens",
    "batch_size",
    "source_prefix",
    "raw",
    "alignments",
)
_LANGUAGE_OPTIONS = ("source_lang", "target_lang")
_STEERING_OPTIONS = ("glossary", "target_prefix", "target_prefixes", "suppress_words", "sample")
_REWRITES = "each round would rewrite the previous round's output"
_CONFLICTS = {
    ("draft", "sample"): "speculative decoding is greedy",
    ("glossary", "rounds"): _REWRITES,
    ("rounds", "sample"): _REWRITES,
    ("rounds", "target_prefix"): _REWRITES,
    ("rounds", "target_prefixes"): _REWRITES,
    ("target_prefix", "target_prefixes"): "an output has only one prefix",
}


@dataclass(kw_only=True)
class SearchConfig:
    """The keyword arguments of `Translator.translate`."""

    beam: int | None = option(
        None,
        "Beam size, where 1 is greedy search. Unset: 4, or 1 with a draft.",
        low=1,
        below=BEAM_BOUND,
    )
    nbest: int = option(
        1,
        "Number of hypotheses to return for each line, at most beam. With sample, the number of samples.",
        low=1,
        below=BEAM_BOUND,
    )
    length_penalty: float = option(
        1.0, "The score is the log-probability divided by the length to this power.", low=-10, below=10
    )
    max_output_length: int | None = option(
        None,
        "Maximum tokens in a sentence's translation, which always has at least one. Unset: 3 x source tokens + 10, "
        "plus min_output_length.",
        low=1,
    )
    min_output_length: int = option(
        0,
        "Minimum tokens in a sentence's translation, not counting EOS. Blank lines stay blank.",
        low=0,
        below=_MIN_LENGTH_BOUND,
    )
    max_input_length: int | None = option(
        None,
        "A sentence with more tokens is split in half until it fits. Unset: the length of the longest training source "
        "(at least 64), or 511 for a pretrained model.",
        low=1,
    )
    batch_tokens: int | None = option(
        None,
        "Maximum padded source tokens to encode at once, which also bounds a fixed batch. Unset: by the device.",
        low=1,
    )
    batch_size: int | None = option(
        None,
        "Maximum sentences that an engine decodes at once. Unset: 64 sentences or 128 hypotheses per CPU core, or up "
        "to 512 for a small Transformer; 1,024 hypotheses for a custom model on a CPU, and 8,192 on a GPU; all within "
        "half of the free memory.",
        low=1,
    )
    source_prefix: str = option(
        "",
        "Text to put before every sentence, such as a source tag or T5's summarize:. A tag may also start each input "
        "line. Unset: the tag that the model was trained with, if it has only one. A corrector copies a prefix that "
        "it was not trained with.",
    )
    task: str = option(
        "auto",
        "correct applies only the model's edits to each line, and translate returns its output. auto corrects if the "
        "model or its init was trained on clean text or validated with gleu or m2, or if you set draft, keep_bias, "
        "min_confidence, keep, keep_words, rounds, format=diff or format=m2.",
        choices=("auto", "translate", "correct"),
    )
    source_lang: str | None = option(
        None,
        "Language of the input, as de, deu or the model's own code. Sentence splitting follows it, and NLLB, M2M-100 "
        "and mBART need it. Unset: the model's language, or else en for splitting.",
    )
    target_lang: str | None = option(
        None,
        "Language to translate into, as de, deu or the model's own code. It becomes the model's language token, tag "
        "or task prefix. Unset: the model's only language.",
    )
    split_sentences: bool | None = option(
        None,
        "Translate each sentence of a line separately. Unset: true, except for summarizers and for models trained on "
        "several sentences per line.",
    )
    protect: str = option(
        "", "Regular expression for more text that must appear unchanged in the output. Join several with |."
    )
    raw: bool = option(
        False,
        "Turn off pre- and post-processing, including the check of source_prefix. Lines are only stripped, and split "
        "if they exceed max_input_length (here 1,024 by default) or the model's positions. A model of segmented text "
        "writes its subwords unjoined.",
    )
    target_prefix: str = option(
        "",
        "Force every translation to start with this text, whose tokens count in the score. If it has several "
        "sentences, each is forced on the corresponding source sentence.",
    )
    no_repeat_ngram_size: int = option(
        0,
        "Forbid repeating an n-gram of this many tokens in a sentence, unless a prefix needs it. "
        "Tokens are subwords, so a small size also forbids repeating a long word. 0 is off.",
        low=0,
    )
    suppress_words: list[str] | None = option(
        None,
        "Words or phrases that the model may not write, such as [Hund,zu Fuß]. They match whole words, and ignore "
        "case unless they are in capitals. Quote one that has a comma.",
    )
    alignments: bool = option(
        False,
        "Give each hypothesis or scored pair its word alignments, as [source_start, source_end, target_start, "
        "target_end] in characters. The command needs format=jsonl for them.",
    )
    sample: bool = option(
        False,
        "Sample each token instead of searching. Samples may repeat, and their scores are the model's own, without "
        "temperature, top_k or top_p.",
    )
    temperature: float = option(
        1.0,
        "Sampling temperature, applied before top_k and top_p. Higher gives more varied output.",
        low=0.001,
        below=1000,
    )
    top_k: int = option(0, "Sample only from this many of the most likely tokens. 0 is off.", low=0)
    top_p: float = option(
        1.0, "Nucleus sampling: keep the most likely tokens whose probabilities add up to this, in (0, 1]."
    )
    seed: int = option(
        1, "Random seed for sampling. Another precision or processor can still change a sample.", low=0, below=2**63
    )
    draft: str = option(
        "auto",
        "source speeds up a corrector's greedy search by speculative decoding. It needs a joint vocabulary, and does "
        "not support the LSTM or the convolutional Universal Transformer. With auto, a corrector that supports it "
        "searches greedily, and drafts on a CPU, unless other options need a beam or steer the search.",
        choices=("auto", "none", "source"),
    )
    min_confidence: float | None = option(
        None,
        "From 0 to 1. Drop the best hypothesis's edits of lower confidence. Unset: the threshold that training stored.",
        low=0,
    )
    keep: list[str] | None = option(
        None, "What a corrector leaves alone, as a list, which may be []. Unset: all of them.", choices=KEPT_KINDS
    )
    keep_words: list[str] | None = option(
        None, "Words or phrases that a corrector leaves alone, in any case, such as [colour,per se]."
    )
    tokenized: bool | None = option(
        None,
        "Whether a corrector's input has spaces around its punctuation, as many test sets do. The output has the same "
        "style. Unset: detected from the lines.",
    )
    keep_bias: float = option(
        0.0,
        "Log-probability penalty for departing from the source, which counts in the score. Above 0 gives fewer and "
        "more precise edits, and below 0 gives more. It needs a joint vocabulary.",
        low=-100,
        below=10_000,
    )
    rounds: int = option(
        1,
        "Maximum rounds of correction. A line stops early when it no longer changes or returns to an earlier text. "
        "Edits are relative to the input, and scores and nbest come from the last round that changed the line.",
        low=1,
    )

    def __post_init__(self) -> None:
        if isinstance(self.target_prefix, list | tuple):
            raise UserError("target_prefix must be a string, used for all lines; pass a list as target_prefixes")
        for name in ("suppress_words", "keep", "keep_words"):
            if isinstance(words := getattr(self, name), Set):
                setattr(self, name, list(words))
        check_options(self)
        if isinstance(self.keep, str):
            self.keep = [self.keep]
        if (self.min_confidence or 0) > 1:
            raise UserError(f"min_confidence must be from 0 to 1, not {self.min_confidence!r}")
        if self.max_output_length and self.min_output_length > self.max_output_length:
            raise UserError(
                f"min_output_length={self.min_output_length} is above max_output_length={self.max_output_length}; "
                "change one of them"
            )
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        for name in _LANGUAGE_OPTIONS:
            if (code := getattr(self, name)) is not None:
                from nmt.text.languages import check_language  # late, so that --help does not wait for Babel

                check_language(name, code)
        self.check_combination()

    def check_combination(self, extra_options: Iterable[str] = ()) -> None:
        """Reject conflicting options. `extra_options` names any in use that are not fields of this config."""
        used = {one.name for one in fields(self) if getattr(self, one.name) != one.default}.union(extra_options)
        used -= {"draft"} if self.draft == "none" else set()
        if "target" in used:
            names = {one.name for one in fields(SearchConfig)}.union(EXTRA_OPTIONS)
            if unused := used & names.difference(_SCORING_OPTIONS, _TEXT_OPTIONS, _LANGUAGE_OPTIONS):
                raise UserError(f"{min(unused)} is a search option, and scoring does not search; leave it out")
        for (one, other), reason in _CONFLICTS.items():
            if one in used and other in used:
                raise UserError(f"{one} and {other} cannot be combined, since {reason}; leave out one of them")
        filters = [name for name in self.edit_options if getattr(self, name)]
        if filters and (steering := used.intersection(_STEERING_OPTIONS)):
            raise UserError(f"{filters[0]} could undo what {min(steering)} asks for; leave out one of them")
        if self.raw and (unused := {name for name in used.intersection(_TEXT_OPTIONS) if getattr(self, name)}):
            raise UserError(f"{min(unused)} has no effect with raw=true, which skips pre-processing; leave one out")
        if self.task == "translate" and self.rounds > 1:
            raise UserError("rounds is for correcting; leave out rounds, or task=translate")
        if not self.sample and (unused := used.intersection(_SAMPLING_OPTIONS)):
            raise UserError(f"{min(unused)} has no effect without sample=true; add that, or leave it out")
        if self.sample and (self.beam or 1) > 1:
            raise UserError(f"beam and sample cannot be combined; leave out beam, or ask for nbest={self.beam} samples")
        if self.draft == "source" and max(self.width, self.nbest) > 1:
            raise UserError(f"draft={self.draft} is a greedy search; leave out beam and nbest, or else draft")
        if self.nbest > self.width:
            raise UserError(f"nbest={self.nbest} needs a beam at least as wide; set beam={self.nbest}")

    @property
    def width(self) -> int:
        return self.nbest if self.sample else self.beam or (1 if self.draft == "source" else _DEFAULT_BEAM)

    @property
    def implies_correction(self) -> bool:
        """Whether these options only make sense if the output is a correction of the input."""
        return self.draft == "source" or self.keep_bias != 0 or self.rounds > 1 or bool(self.edit_options)

    @property
    def edit_options(self) -> list[str]:
        """The options in use that choose among a corrector's edits."""
        return [name for name in ("min_confidence", "keep", "keep_words") if getattr(self, name) is not None]


@dataclass(kw_only=True)
class TranslateConfig(SearchConfig):
    model: Paths = path_option(
        None,
        "A model folder (the out of a training run), one of its checkpoints, or a pretrained model. A list such as "
        "[a,b], or a glob, is an ensemble. Required.",
    )
    average: bool = option(False, "Average the weights of the listed models or checkpoints, instead of an ensemble.")
    input: str = path_option("-", "File to translate, or a folder of documents. - is standard input.")
    output: str = path_option("-", "File or folder for the translations. - is standard output, as is /dev/stdout.")
    input_format: str = option(
        "auto",
        "text translates whole lines, tabs included. table translates the source column, and skips the header and "
        "blank rows; from a pipe, it first waits for 1,000 rows to detect the layout. The others are documents of up "
        "to 32 MB, in which only the text changes. auto goes by the suffix, compressed or not: table for .tsv, .csv "
        "and .jsonl, a document for .html, .htm, .xhtml, .md, .markdown, .srt, .vtt, .po, .pot, .xlf, .xliff and "
        ".json, and the sentences of an .m2 file. In a folder, a format selects the files to translate.",
        choices=(*INPUT_FORMATS, *DOCUMENT_FORMATS),
    )
    columns: list[Any] | None = option(None, COLUMNS_DOC)
    glossary: str | None = path_option(
        None,
        "TSV or CSV file of source terms and their required translations. It is always UTF-8, and holds up to a "
        "million lines and 200 characters per term.",
    )
    shortlist: str | None = path_option(
        None,
        "A file from nmt-shortlist, or true for the one in the model's folder. The output layer is then computed only "
        "for frequent tokens and those that are likely for each sentence, which is faster on a CPU.",
    )
    factors: Paths = path_option(
        None,
        "For a model with source factors: their files, in the order of training, with a label for each input word.",
    )
    target_prefixes: str | None = path_option(
        None,
        "File with a target_prefix for each input line. A blank line forces nothing, and an input line with nothing "
        "to translate is still copied.",
    )
    target: str | None = path_option(
        None,
        "File or table of translations to score instead of searching. A pair with over max_input_length tokens on a "
        "side (here 1,024 by default) scores -inf, or null in JSON. Two blank lines score 0.",
    )
    format: str = option(
        "text",
        "Output format. jsonl adds scores and warnings. diff and m2 show a corrector's edits, and diff uses colours "
        "on a terminal unless NO_COLOR is set.",
        choices=("text", "jsonl", "diff", "m2"),
    )
    stats: str | None = path_option(
        None,
        "JSON file to write with sentences (the number of lines), target_tokens (in the best hypotheses, without EOS) "
        "and seconds (from the first line read to the last written), summed over restarts.",
    )
    encoding: str = option("utf-8", ENCODING_DOC)
    devices: Any = devices_option()
    precision: str = decoding_precision_option()
    allow_code: bool = option(False, "Allow importing the Python class that a custom model's folder names.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if empty := [
            name
            for name in ("glossary", "shortlist", "factors", "target_prefixes", "target")
            if getattr(self, name) == ""
        ]:
            raise UserError(f"{empty[0]}= names no file; give one, or leave the option out")
        if self.alignments and self.format != "jsonl":
            raise UserError("alignments are written only as JSON Lines; add format=jsonl")
        if self.target and self.implies_correction:
            raise UserError(f"format={self.format} shows edits, and target gives scores; use format=text or jsonl")

    @property
    def implies_correction(self) -> bool:
        return super().implies_correction or self.format in ("diff", "m2")
