"""Error patterns and their frequencies, learned from real writers' sentences and their corrections."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nmt.io.pairs import Pair
from nmt.text.correction.edits import changed_spans
from nmt.text.words import split_words

_MAX_SPAN_WORDS = 3
_SMOOTHING = 5  # added to each count of correct uses, so that one error in one use does not become a rule

_Span = tuple[str, ...]  # words, each with the space before it


@dataclass(frozen=True)
class ErrorPatterns:
    # By first correct word: the correct words, the wrong words, and the probability of that error.
    errors: dict[str, list[tuple[list[str], list[str], float]]]
    totals: dict[str, float]  # the sum of those probabilities, by first word

    @classmethod
    def learn(cls, pairs: Iterable[Pair]) -> "ErrorPatterns":
        sentences = [(split_words(f" {wrong}"), split_words(f" {right}")) for wrong, right in pairs]
        error_counts = Counter(error for wrong, right in sentences for error in _extract_errors(wrong, right))
        spans = {right for right, _ in error_counts}
        uses = Counter(
            span
            for _, words in sentences
            for length in range(1, _MAX_SPAN_WORDS + 1)
            for span in zip(*(words[shift:] for shift in range(length)), strict=False)
            if span in spans
        )
        errors = defaultdict(list)
        for (right, wrong), count in error_counts.most_common():
            errors[right[0]].append((list(right), list(wrong), count / (uses[right] + _SMOOTHING)))
        totals = {word: sum(probability for *_, probability in entries) for word, entries in errors.items()}
        return cls(dict(errors), totals)

    def apply(self, words: list[str], scale: float, rng: random.Random) -> None:
        """Make each error in `words`, in place, at `scale` times its observed frequency."""
        first_edited = len(words)
        for index in reversed(range(len(words))):
            if (probability := self.totals.get(words[index])) and (draw := rng.random() / scale) < probability:
                for right, wrong, probability in self.errors[words[index]]:
                    if (draw := draw - probability) < 0:
                        end = index + len(right)
                        if end <= first_edited and words[index:end] == right:
                            words[index:end], first_edited = wrong, index
                        break


def _extract_errors(wrong: list[str], right: list[str]) -> Iterator[tuple[_Span, _Span]]:
    spans = changed_spans(right, wrong)
    if sum(end - start for start, end, _, _ in spans) > len(right) / 2:  # a rewrite, or a translation
        return
    for start, end, wrong_start, wrong_end in spans:
        if start == end:  # anchor extra words to the next word, or at the end to the previous one
            if end < len(right):
                end, wrong_end = end + 1, wrong_end + 1
            else:
                start, wrong_start = start - 1, wrong_start - 1
        if max(end - start, wrong_end - wrong_start) <= _MAX_SPAN_WORDS:
            yield tuple(right[start:end]), tuple(wrong[wrong_start:wrong_end])
