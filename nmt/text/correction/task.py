"""Pre- and post-processing for a corrector."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from nmt.text.correction.edits import Edit, find_edits
from nmt.text.correction.restoring import apply_correction
from nmt.text.correction.tokenized import are_tokenized, detect_tokenized, detokenize, keep_spacing, tokenize
from nmt.text.markup.extraction import extract_tags
from nmt.text.masking import unmask
from nmt.text.normalization import clean_output
from nmt.text.preprocess import Fits, PreprocessedLine, Preprocessor, Sentence
from nmt.text.sentences import Range
from nmt.text.tasks import SentenceOutput, Task


class CorrectionTask(Task):
    """Only the model's edits are applied to the line, so everything else is preserved byte for byte."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        round_trip: Callable[[str], str],
        is_input_tokenized: bool | None = None,
        is_model_tokenized: bool | None = None,
    ) -> None:
        """`round_trip` encodes and decodes a text. The input's style is detected if None, and the model's unknown."""
        self._preprocessor, self._round_trip = preprocessor, round_trip
        self._is_input_tokenized, self._is_model_tokenized = is_input_tokenized, is_model_tokenized
        self._are_most_tokenized: bool | None = None

    def observe(self, lines: Iterable[str]) -> None:
        """The first lines that agree on a style decide for those that show none."""
        if self._are_most_tokenized is None and self._is_input_tokenized is None:
            self._are_most_tokenized = are_tokenized(lines)

    def _is_tokenized(self, line: str) -> bool:
        if self._is_input_tokenized is not None:
            return self._is_input_tokenized
        if self._are_most_tokenized is None:
            return bool(detect_tokenized(line))
        return self._are_most_tokenized and detect_tokenized(line) is not False

    def preprocess(self, line: str, terms: Sequence[Range] = (), fits: Fits | None = None) -> PreprocessedLine:
        tokenized = self._is_tokenized(line)
        result, sentences = self._preprocessor.preprocess(line, terms, fits)._replace(is_tokenized=tokenized), []
        for sentence in result.sentences:
            text = result.plain(sentence)
            masked = self._preprocessor.mask(shown) if (shown := self._restyle(result, text)) != text else None
            is_usable = masked and (not fits or fits(result.prefix, masked.text))
            sentences.append(sentence._replace(masked=masked, restyled=shown) if masked and is_usable else sentence)
        return result._replace(sentences=sentences)

    def _restyle(self, line: PreprocessedLine, sentence: str) -> str:
        """Tokenize or detokenize a sentence, to match the model's training text."""
        if self._is_model_tokenized in (None, line.is_tokenized):
            return sentence
        return detokenize(sentence) if line.is_tokenized else tokenize(sentence)

    def model_text(self, line: PreprocessedLine, sentence: Sentence, corrected: str) -> str:
        """What the model would write for this correction of the sentence."""
        if sentence.markup:
            corrected = extract_tags(corrected, is_partial=True).plain
        if sentence.masked.text == line.plain(sentence) and not line.is_tokenized:
            return corrected
        masked = self._preprocessor.mask(self._restyle(line, corrected))
        return masked.text if masked else corrected

    def postprocess(self, line: PreprocessedLine, sentence: Sentence, output: SentenceOutput) -> tuple[str, list[str]]:
        masked, text = sentence.masked, line.plain(sentence)
        cleaned = clean_output(output.text)
        if cleaned == output.text != masked.text and not output.is_truncated:
            corrected = apply_correction(sentence.restyled or text, masked, self._round_trip(masked.text), cleaned)
            is_raw = self._is_model_tokenized is False and not (line.is_tokenized or detect_tokenized(corrected))
            text = corrected if is_raw else keep_spacing(text, corrected, line.is_tokenized)
        if not text.startswith(output.prefix):
            text = unmask(masked, cleaned)[0]
        return text, ["invalid_character"] * (cleaned != output.text)

    def join(self, line: PreprocessedLine, texts: Sequence[str]) -> str:
        return "".join(gap + text for gap, text in zip(line.gaps, [*texts, ""], strict=True))

    def edits(self, line: PreprocessedLine, texts: Sequence[str]) -> tuple[Edit, ...]:
        """The edits that turn the line's sentences into `texts`, at their offsets in the line."""
        edits: list[Edit] = []
        for (start, end, *_), text in zip(line.sentences, texts, strict=True):
            found = find_edits(line.original[start:end], text)
            edits += (replace(edit, start=start + edit.start, end=start + edit.end) for edit in found)
        return tuple(edits)
