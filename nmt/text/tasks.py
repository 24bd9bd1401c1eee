"""Pre- and post-processing for translation and for raw text. correction/task.py has that of a corrector."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nmt.text.alphabet import Alphabet
from nmt.text.masking import MaskedSentence, unmask
from nmt.text.normalization import clean_output, uppercase
from nmt.text.preprocess import Fits, PreprocessedLine, Preprocessor, Sentence, split_to_fit
from nmt.text.protected import keeps_numbers
from nmt.text.sentences import Range
from nmt.text.words import is_unspaced


class SentenceOutput(NamedTuple):
    """The model's detokenized output for one sentence."""

    text: str
    is_truncated: bool = False
    prefix: str = ""  # the forced target prefix


class Task(ABC):
    def observe(self, lines: Iterable[str]) -> None:  # noqa: B027
        """Look at a window's lines, before each is pre-processed."""

    def is_plain(self, line: str) -> bool:
        """Whether the line can go to the model as it is."""
        return False

    def is_finished(self, line: str, output: str) -> bool:
        """Whether the output for a plain line can go to the user as it is."""
        return True

    @abstractmethod
    def preprocess(self, line: str, terms: Sequence[Range] = (), fits: Fits | None = None) -> PreprocessedLine: ...

    def retry(self, line: PreprocessedLine, sentence: Sentence, output: str) -> Sentence | None:
        """The sentence masked differently for another search, if this output lost a protected span."""
        return None

    @abstractmethod
    def postprocess(self, line: PreprocessedLine, sentence: Sentence, output: SentenceOutput) -> tuple[str, list[str]]:
        """Postprocess a sentence's output. Returns the text, and any warnings."""

    def join(self, line: PreprocessedLine, texts: Sequence[str]) -> str:
        """Chinese and Japanese have no space between sentences, so one is added or dropped as the target needs."""
        first, *between, last = line.gaps if texts else (*line.gaps, "")
        parts = [first, *texts[:1]]
        for gap, before, after in zip(between, texts, texts[1:], strict=False):
            if gap in ("", " ") and before and after:
                gap = "" if is_unspaced(before[-1]) and is_unspaced(after[0]) else " "
            parts += [gap, after]
        return "".join([*parts, last]).rstrip("\r\n") if line.original.strip() else ""


class TranslationTask(Task):
    def __init__(self, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor

    def is_plain(self, line: str) -> bool:
        return self._preprocessor.is_plain(line)

    def is_finished(self, line: str, output: str) -> bool:
        return output.isprintable() and "\ufffd" not in output and output.strip() != "" and keeps_numbers(line, output)

    def preprocess(self, line: str, terms: Sequence[Range] = (), fits: Fits | None = None) -> PreprocessedLine:
        return self._preprocessor.preprocess(line, terms, fits)

    def retry(self, line: PreprocessedLine, sentence: Sentence, output: str) -> Sentence | None:
        if not sentence.masked.spans or line.is_summary:
            return None
        masked = sentence.masked.for_retry(sentence.masked.missing(output))
        return sentence._replace(masked=masked) if masked else None

    def postprocess(self, line: PreprocessedLine, sentence: Sentence, output: SentenceOutput) -> tuple[str, list[str]]:
        masked, text = sentence.masked, clean_output(output.text)
        warnings = ["invalid_character"] * (text != output.text)
        for tag in {tag.text for tag in sentence.markup.tags} if sentence.markup and "<" in text else ():
            text = text.replace(tag, "")  # a model that was trained on tags may write them unasked
        if masked.is_in_capitals:
            text = uppercase(text, output.prefix)
        if not text.strip():
            return line.plain(sentence), [*warnings, "untranslated"]
        if not masked.spans:
            return text, warnings
        text, more = unmask(masked, text, needs_all=not line.is_summary)  # a summary may leave spans out
        return text, warnings + more


class RawTask(Task):
    """No pre- or post-processing. A line is split only if the model cannot take it whole."""

    def __init__(self, source_prefix: str, alphabet: Alphabet) -> None:
        self._prefix, self._alphabet = source_prefix, alphabet

    def is_plain(self, line: str) -> bool:
        return line != "" and line == line.strip()

    def preprocess(self, line: str, terms: Sequence[Range] = (), fits: Fits | None = None) -> PreprocessedLine:
        return self._split(line, 0, self._prefix, fits)

    def _split(self, line: str, tag_end: int, prefix: str, fits: Fits | None) -> PreprocessedLine:
        text = line[tag_end:]
        ranges = [(len(line) - len(text.lstrip()), len(line.rstrip()))] * bool(text.strip())
        if fits and ranges:
            ranges = split_to_fit(line, ranges[0], lambda start, end: fits(prefix, line[start:end]))
        sentences = [Sentence(start, end, MaskedSentence(line[start:end], self._alphabet)) for start, end in ranges]
        gaps = ["", *[" "] * (len(ranges) - 1), ""] if ranges else [""]
        return PreprocessedLine(line, prefix, sentences, gaps, text)

    def postprocess(self, line: PreprocessedLine, sentence: Sentence, output: SentenceOutput) -> tuple[str, list[str]]:
        return output.text, []
