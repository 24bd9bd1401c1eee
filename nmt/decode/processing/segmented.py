"""Pre- and post-processing for a model of segmented text: its tokens go in as they are, and its subwords are joined."""

from collections.abc import Callable, Sequence

from nmt.decode.config import SearchConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.errors import UserError
from nmt.text.correction.restoring import undo_tokenizer_changes
from nmt.text.preprocess import Fits, PreprocessedLine, Sentence
from nmt.text.sentences import Range
from nmt.text.subwords import join_subwords
from nmt.text.tags import Tags
from nmt.text.tasks import RawTask, SentenceOutput


def check_segmented_options(spec: EnsembleSpec, config: SearchConfig) -> None:
    for name in ("split_sentences", "protect"):
        if getattr(config, name):
            raise UserError(f"{name} needs raw text, and this model takes segmented text as it is; leave it out")
    if config.rounds > 1:
        reject_subwords(spec, "rounds")


def reject_subwords(spec: EnsembleSpec, option: str) -> None:
    if spec.usage.subwords:
        raise UserError(f"{option} needs whole words, which this model cannot split into its subwords; leave it out")


class SegmentedTask(RawTask):
    def __init__(self, spec: EnsembleSpec, tags: Tags, round_trip: Callable[[str], str], corrects: bool) -> None:
        """`round_trip` tokenizes and detokenizes a text."""
        super().__init__(tags.default or "", spec.alphabet)
        self._tags, self._round_trip, self._corrects = tags, round_trip, corrects
        self._source, self._subwords = spec.tokenizers.source, spec.usage.subwords

    def is_plain(self, line: str) -> bool:
        return super().is_plain(line) and not (self._corrects or self._tags.may_have_tag(line))

    def is_finished(self, line: str, output: str) -> bool:
        return self._join_subwords(output) == output and not self._source.missing_tokens([line])

    def preprocess(self, line: str, terms: Sequence[Range] = (), fits: Fits | None = None) -> PreprocessedLine:
        prefix, start = self._tags.split(line)
        if prefix is None and line.strip():
            raise self._tags.missing()
        preprocessed = self._split(line, start, prefix or "", fits)
        # A corrector's edits are found between its output and the original line, so both need whole words.
        return preprocessed._replace(original=self._join_subwords(line)) if self._corrects else preprocessed

    def postprocess(self, line: PreprocessedLine, sentence: Sentence, output: SentenceOutput) -> tuple[str, list[str]]:
        source, text = sentence.masked.text, output.text
        if self._corrects:  # keep the unknown tokens, which the model cannot write
            text = source if output.is_truncated else undo_tokenizer_changes(source, self._round_trip(source), text)
        return self._join_subwords(text), ["unknown_token"] * bool(self._source.missing_tokens([source]))

    def _join_subwords(self, text: str) -> str:
        return join_subwords(text, self._subwords) if self._subwords else text
