"""Making mistakes in correct text."""

import random
from collections.abc import Callable
from dataclasses import asdict

from nmt.data.config import NoiseConfig
from nmt.data.noise.error_patterns import ErrorPatterns
from nmt.data.noise.lexicon import Lexicon, WeightedChoices, is_punctuation, is_word
from nmt.text.words import split_words

_TRIES = 12  # places that are offered to an operation before it is given up
_EVENNESS = 2.0  # shape of the gamma distribution of the sentences' rates; lower makes them differ more
_LONG_WORD = 7  # letters; shorter words are misspelt less

# Changes the words, each with the space before it, at one place. Returns false if the place does not suit it.
_Operation = Callable[[list[str], int, random.Random], bool]


class NoiseGenerator:
    def __init__(self, config: NoiseConfig, lexicon: Lexicon, patterns: ErrorPatterns) -> None:
        self.config, self._lexicon, self._patterns = config, lexicon, patterns
        self._operations: dict[str, _Operation] = {
            "spelling": self._misspell,
            "inflection": self._inflect,
            "lookalike": self._mistake,
            "function_word": self._exchange,
            "delete": self._delete,
            "insert": self._insert,
            "swap": _swap,
            "case": _recase,
            "punctuation": self._repunctuate,
            "spacing": _respace,
        }
        self._kinds = WeightedChoices({name: share for name in self._operations if (share := asdict(config)[name])})

    def __call__(self, text: str, rng: random.Random) -> str:
        words = split_words(f" {text}")  # the space makes the first word like any other
        carelessness = rng.gammavariate(_EVENNESS, 1 / _EVENNESS)
        if self.config.patterns:
            self._patterns.apply(words, self.config.patterns * carelessness, rng)
        for _ in range(int(self.config.rate * carelessness * len(words) + rng.random()) if self._kinds.texts else 0):
            operation = self._operations[self._kinds.draw(rng)]
            for _ in range(_TRIES):
                if operation(words, int(rng.random() * len(words)), rng):
                    break
        return "".join(words).strip() or text

    def _misspell(self, words: list[str], place: int, rng: random.Random) -> bool:
        word = words[place].lstrip().lower()
        if not is_word(word) or rng.random() * _LONG_WORD**2 > (len(word) - 1) ** 2:
            return False
        wrong = self._slip(word, rng)
        if len(word) >= _LONG_WORD and rng.random() < 0.2:
            wrong = self._slip(wrong, rng)
        return _replace(words, place, wrong)

    def _slip(self, word: str, rng: random.Random) -> str:
        """One letter is lost, doubled, moved, added or changed. It is seldom the first."""
        at = 0 if rng.random() < 0.04 else rng.randrange(1, len(word))
        head, letter, tail = word[:at], word[at], word[at + 1 :]
        kind = rng.random()
        if kind < 0.15 and (doubles := [i for i in range(1, len(word)) if word[i] == word[i - 1]]):
            at = rng.choice(doubles)
            return word[:at] + word[at + 1 :]
        if kind < 0.32:
            return head + tail
        if kind < 0.39:
            return head + letter + letter + tail
        if kind < 0.51:
            return head + tail[:1] + letter + tail[1:]
        if kind < 0.65:
            return head + self._letter_between(head, letter, rng) + letter + tail
        others = (self._letter_between(head, tail, rng) for _ in range(_TRIES))
        return head + next((other for other in others if other != letter), letter) + tail

    def _letter_between(self, head: str, tail: str, rng: random.Random) -> str:
        letters = self._lexicon.letters.get((head[-1:] or " ") + (tail[:1] or " "))
        return letters.draw(rng) if letters else ""

    def _inflect(self, words: list[str], place: int, rng: random.Random) -> bool:
        return _confuse(words, place, self._lexicon.inflections, rng)

    def _mistake(self, words: list[str], place: int, rng: random.Random) -> bool:
        return _confuse(words, place, self._lexicon.lookalikes, rng)

    def _exchange(self, words: list[str], place: int, rng: random.Random) -> bool:
        return self._is_picked(words[place], rng) and _confuse(words, place, self._lexicon.alternatives, rng)

    def _delete(self, words: list[str], place: int, rng: random.Random) -> bool:
        return self._is_picked(words[place], rng) and _remove(words, place)

    def _is_picked(self, word: str, rng: random.Random) -> bool:
        """Only frequent words are: a rare one could not be guessed back, and the model would learn to invent."""
        return rng.random() < self._lexicon.frequent.get(word.lstrip().lower(), 0)

    def _insert(self, words: list[str], place: int, rng: random.Random) -> bool:
        filler = self._lexicon.fillers.draw(rng)
        if not place or filler[:1].isspace() != words[place][:1].isspace():
            return False
        words.insert(place, filler)
        return True

    def _repunctuate(self, words: list[str], place: int, rng: random.Random) -> bool:
        mark, kind = self._lexicon.marks.draw(rng), rng.random()
        if is_punctuation(words[place].lstrip()):
            if place == len(words) - 1 and rng.random() < 0.9:  # few forget to end a sentence
                return False
            return _remove(words, place) if kind < 0.9 else _replace(words, place, mark.lstrip())
        if (
            kind > 0.015 or not place or is_punctuation(words[place - 1].lstrip())
        ):  # there are many more gaps than marks
            return False
        words.insert(place, mark)
        return True


def _confuse(words: list[str], place: int, confusions: dict[str, WeightedChoices], rng: random.Random) -> bool:
    others = confusions.get(words[place].lstrip().lower())
    return others is not None and _replace(words, place, others.draw(rng))


def _replace(words: list[str], place: int, new: str) -> bool:
    """The space before the word stays, and so do its capitals."""
    old = words[place].lstrip()
    if not new or new == old.lower():
        return False
    if len(old) > 1 and old.isupper():
        new = new.upper()
    elif old[:1].isupper():
        new = new.capitalize()
    words[place] = words[place].removesuffix(old) + new
    return True


def _remove(words: list[str], place: int) -> bool:
    if len(words) == 1:
        return False
    removed = words.pop(place)
    if removed[:1].isspace() and place < len(words) and words[place][:1].isalnum():  # as after an opening bracket
        words[place] = " " + words[place]
    if not place and removed.lstrip().istitle():
        words[0] = _with_initial(words[0], str.upper)
    return True


def _swap(words: list[str], place: int, rng: random.Random) -> bool:
    pair = [word.lstrip() for word in words[place : place + 2]]
    if not place or len(pair) < 2 or not all(map(is_word, pair)):
        return False
    for offset in (0, 1):
        words[place + offset] = words[place + offset].removesuffix(pair[offset]) + pair[1 - offset]
    return True


def _recase(words: list[str], place: int, rng: random.Random) -> bool:
    initial = words[place].lstrip()[:1]
    if not (initial.isupper() or (initial.islower() and rng.random() < 0.03)):  # capitals are lost more than added
        return False
    words[place] = _with_initial(words[place], str.swapcase)
    return True


def _with_initial(word: str, change: Callable[[str], str]) -> str:
    start = len(word) - len(word.lstrip())
    return word[:start] + change(word[start : start + 1]) + word[start + 1 :]


def _respace(words: list[str], place: int, rng: random.Random) -> bool:
    """Join the word to the one before, or cut it in two."""
    word = words[place]
    if rng.random() < 0.5:
        words[place] = word.lstrip() if place else word
    elif len(word) > 4:
        cut = rng.randrange(3, len(word) - 1)
        words[place : place + 1] = word[:cut], f" {word[cut:]}"
    return words[place] != word
