"""The mistakes that real writers make, and how often, learnt from their sentences and the corrections."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nmt.io.pairs import Pair
from nmt.text.edits import changed_spans
from nmt.text.words import split_words

_LONGEST_SPAN = 3  # words
_UNSEEN_USES = 5  # added to each count of correct uses, so that one slip in one use is not taken for a rule

_Span = tuple[str, ...]  # words, each with the space before it


@dataclass(frozen=True)
class ErrorPatterns:
    # By the first correct word: the correct words, what was written in their place, and the chance of that.
    mistakes: dict[str, list[tuple[list[str], list[str], float]]]
    chances: dict[str, float]  # their sum for each first word

    @classmethod
    def learn(cls, pairs: Iterable[Pair]) -> "ErrorPatterns":
        sentences = [(split_words(f" {wrong}"), split_words(f" {right}")) for wrong, right in pairs]
        slips = Counter(slip for wrong, right in sentences for slip in _slips(wrong, right))
        spans = {right for right, _ in slips}
        uses = Counter(
            span
            for _, words in sentences
            for length in range(1, _LONGEST_SPAN + 1)
            for span in zip(*(words[shift:] for shift in range(length)), strict=False)
            if span in spans
        )
        mistakes = defaultdict(list)
        for (right, wrong), count in slips.most_common():
            mistakes[right[0]].append((list(right), list(wrong), count / (uses[right] + _UNSEEN_USES)))
        return cls(dict(mistakes), {word: sum(chance for *_, chance in own) for word, own in mistakes.items()})

    def apply(self, words: list[str], scale: float, rng: random.Random) -> None:
        """Make each mistake `scale` times as often as it was seen."""
        untouched = len(words)
        for place in reversed(range(len(words))):
            if (chance := self.chances.get(words[place])) and (draw := rng.random() / scale) < chance:
                for right, wrong, chance in self.mistakes[words[place]]:
                    if (draw := draw - chance) < 0:
                        end = place + len(right)
                        if end <= untouched and words[place:end] == right:
                            words[place:end], untouched = wrong, place
                        break


def _slips(wrong: list[str], right: list[str]) -> Iterator[tuple[_Span, _Span]]:
    spans = changed_spans(right, wrong)
    if sum(end - start for start, end, _, _ in spans) > len(right) / 2:  # a rewrite, or a translation
        return
    for start, end, wrong_start, wrong_end in spans:
        if start == end:  # words too many are tied to the word after them, or else to the last
            if end < len(right):
                end, wrong_end = end + 1, wrong_end + 1
            else:
                start, wrong_start = start - 1, wrong_start - 1
        if max(end - start, wrong_end - wrong_start) <= _LONGEST_SPAN:
            yield tuple(right[start:end]), tuple(wrong[wrong_start:wrong_end])
