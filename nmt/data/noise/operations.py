"""The edits that noise makes to a sentence, which is a list of words that each have their leading space."""

import random
from collections.abc import Callable

from nmt.data.noise.lexicon import WeightedChoices

# Edits the words at one index. Returns False if it does not apply there.
Operation = Callable[[list[str], int, random.Random], bool]


def substitute(confusions: dict[str, WeightedChoices], words: list[str], index: int, rng: random.Random) -> bool:
    others = confusions.get(words[index].lstrip().lower())
    return others is not None and replace_word(words, index, others.sample(rng))


def replace_word(words: list[str], index: int, new: str) -> bool:
    """Replace a word, but keep its leading space and its capitalization."""
    old = words[index].lstrip()
    if not new or new == old.lower():
        return False
    if len(old) > 1 and old.isupper():
        new = new.upper()
    elif old[:1].isupper():
        new = new.capitalize()
    words[index] = words[index].removesuffix(old) + new
    return True


def remove_word(words: list[str], index: int) -> bool:
    if len(words) == 1:
        return False
    removed = words.pop(index)
    if removed[:1].isspace() and index < len(words) and words[index][:1].isalnum():  # as after an opening bracket
        words[index] = " " + words[index]
    if not index and removed.lstrip().istitle():
        words[0] = with_initial(words[0], str.upper)
    return True


def with_initial(word: str, change: Callable[[str], str]) -> str:
    start = len(word) - len(word.lstrip())
    return word[:start] + change(word[start : start + 1]) + word[start + 1 :]
