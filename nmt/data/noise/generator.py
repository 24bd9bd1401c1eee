"""Generating synthetic errors in correct text."""

import random
from functools import partial

from nmt.data.config import NoiseConfig
from nmt.data.noise import english
from nmt.data.noise.error_patterns import ErrorPatterns
from nmt.data.noise.lexicon import Lexicon, WeightedChoices, is_mark, is_word
from nmt.data.noise.operations import Operation, remove_word, replace_word, substitute, with_initial
from nmt.text.words import split_words

_MAX_TRIES = 12  # random positions to try for an operation
_GAMMA_SHAPE = 2.0  # of the distribution of the sentences' error rates; lower makes them vary more
_LONG_WORD_LENGTH = 7  # shorter words get fewer typos
# In English, these fractions of the sentences are correct or have no misspellings, and of the misspellings are by ear.
_CORRECT, _SPELL_CHECKED, _BY_EAR = 0.12, 0.25, 0.55


class NoiseGenerator:
    def __init__(self, config: NoiseConfig, lexicon: Lexicon, patterns: ErrorPatterns) -> None:
        self.config, self._lexicon, self._patterns = config, lexicon, patterns
        self._operations: dict[str, Operation] = {
            "spelling": self._misspell,
            "inflection": partial(substitute, lexicon.inflections),
            "lookalike": partial(substitute, lexicon.lookalikes),
            "function_word": self._replace_function_word,
            "delete": self._delete,
            "insert": self._insert,
            "swap": _swap,
            "case": _change_case,
            "punctuation": self._change_punctuation,
            "spacing": _change_spacing,
        }
        self._is_english = lexicon.is_english if config.english is None else config.english
        if self._is_english:
            self._operations |= english.OPERATIONS
        weights = vars(config)
        self._error_types = WeightedChoices({name: weights[name] for name in self._operations if weights[name]})

    def __call__(self, text: str, rng: random.Random) -> str:
        words = split_words(f" {text}")  # the space makes the first word like any other
        scale = rng.gammavariate(_GAMMA_SHAPE, 1 / _GAMMA_SHAPE)
        if self.config.patterns:
            self._patterns.apply(words, self.config.patterns * scale, rng)
        if self._is_english and rng.random() < _CORRECT:
            scale = 0
        is_spell_checked = self._is_english and rng.random() < _SPELL_CHECKED
        for _ in range(int(self.config.rate * scale * len(words) + rng.random()) if self._error_types.texts else 0):
            if (kind := self._error_types.sample(rng)) == "spelling" and is_spell_checked:
                continue
            for _ in range(_MAX_TRIES):
                index = int(rng.random() * len(words))
                if not self._is_protected(kind, words, index) and self._operations[kind](words, index, rng):
                    break
        return "".join(words).strip() or text

    def _is_protected(self, kind: str, words: list[str], index: int) -> bool:
        return self._is_english and kind not in english.OPERATIONS and english.is_name(words, index)

    def _misspell(self, words: list[str], index: int, rng: random.Random) -> bool:
        word = words[index].lstrip().lower()
        if not is_word(word) or rng.random() * _LONG_WORD_LENGTH**2 > (len(word) - 1) ** 2:
            return False
        wrong = self._typo(word, rng)
        if len(word) >= _LONG_WORD_LENGTH and rng.random() < 0.2:
            wrong = self._typo(wrong, rng)
        return replace_word(words, index, wrong)

    def _typo(self, word: str, rng: random.Random) -> str:
        """Drop, double, move, add or change one letter, which is seldom the first."""
        if self._is_english and rng.random() < _BY_EAR and (wrong := english.misspell_by_ear(word, rng)) != word:
            return wrong if len(wrong) > 1 else word
        at = 0 if rng.random() < 0.04 else rng.randrange(1, len(word))
        head, letter, tail = word[:at], word[at], word[at + 1 :]
        draw = rng.random()
        if draw < 0.15 and (doubles := [i for i in range(1, len(word)) if word[i] == word[i - 1]]):
            at = rng.choice(doubles)
            return word[:at] + word[at + 1 :]
        if draw < 0.32:
            return head + tail
        if draw < 0.39:
            return head + letter + letter + tail
        if draw < 0.51:
            return head + tail[:1] + letter + tail[1:]
        if draw < 0.65:
            return head + self._letter_between(head, letter, rng) + letter + tail
        others = (self._letter_between(head, tail, rng) for _ in range(_MAX_TRIES))
        return head + next((other for other in others if other != letter), letter) + tail

    def _letter_between(self, head: str, tail: str, rng: random.Random) -> str:
        letters = self._lexicon.letters.get((head[-1:] or " ") + (tail[:1] or " "))
        return letters.sample(rng) if letters else ""

    def _replace_function_word(self, words: list[str], index: int, rng: random.Random) -> bool:
        return self._picks_frequent(words[index], rng) and substitute(self._lexicon.alternatives, words, index, rng)

    def _delete(self, words: list[str], index: int, rng: random.Random) -> bool:
        return self._picks_frequent(words[index], rng) and remove_word(words, index)

    def _picks_frequent(self, word: str, rng: random.Random) -> bool:
        """Only frequent words qualify: a rare one cannot be recovered, so the model would learn to hallucinate."""
        return rng.random() < self._lexicon.frequent.get(word.lstrip().lower(), 0)

    def _insert(self, words: list[str], index: int, rng: random.Random) -> bool:
        word = self._lexicon.insertions.sample(rng)
        if not index or word[:1].isspace() != words[index][:1].isspace():
            return False
        words.insert(index, word)
        return True

    def _change_punctuation(self, words: list[str], index: int, rng: random.Random) -> bool:
        mark, draw = self._lexicon.punctuation.sample(rng), rng.random()
        if is_mark(words[index].lstrip()):
            if index == len(words) - 1 and rng.random() < 0.9:  # writers seldom omit final punctuation
                return False
            return remove_word(words, index) if draw < 0.9 else replace_word(words, index, mark.lstrip())
        if draw > 0.015 or not index or is_mark(words[index - 1].lstrip()):  # gaps far outnumber punctuation
            return False
        words.insert(index, mark)
        return True


def _swap(words: list[str], index: int, rng: random.Random) -> bool:
    pair = [word.lstrip() for word in words[index : index + 2]]
    if not index or len(pair) < 2 or not all(map(is_word, pair)):
        return False
    for offset in (0, 1):
        words[index + offset] = words[index + offset].removesuffix(pair[offset]) + pair[1 - offset]
    return True


def _change_case(words: list[str], index: int, rng: random.Random) -> bool:
    initial = words[index].lstrip()[:1]
    if not (initial.isupper() or (initial.islower() and rng.random() < 0.03)):  # dropping a capital is more common
        return False
    words[index] = with_initial(words[index], str.swapcase)
    return True


def _change_spacing(words: list[str], index: int, rng: random.Random) -> bool:
    """Join the word to the previous one, or split it in two."""
    word = words[index]
    if rng.random() < 0.5:
        words[index] = word.lstrip() if index else word
    elif len(word) > 4:
        split = rng.randrange(3, len(word) - 1)
        words[index : index + 1] = word[:split], f" {word[split:]}"
    return words[index] != word
