"""Which words are forms of a glossary's word: by a lexicon in English, and by Snowball's stemmers in other languages.

A stemmer would be too bold for English, where it joins university with universe.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from threading import Lock

import snowballstemmer
from babel import Locale

from nmt.text.correction.english import AUXILIARIES, FUNCTION_WORDS, lexemes

_MIN_LENGTH = 3  # of a stem
_CACHED_WORDS = 100_000


class Inflections:
    def __init__(self, language: str | None) -> None:
        self._is_english = language in (None, "en")
        self._stem = None if self._is_english else _stemmer(str(language))

    def key(self, word: str) -> str:
        """What a glossary's word is listed under."""
        return self._stem(word) if self._stem else word.casefold()

    def keys(self, word: str) -> Sequence[str]:
        """What a text's word is looked up under."""
        return _english_lemmas(word.casefold()) if self._is_english else [self.key(word)]

    def may_be_verb(self, word: str) -> bool:
        return self._is_english and any(one.part_of_speech == "verb" for one in lexemes(word.strip().casefold()))

    def suits(self, words: Sequence[str], listed: Sequence[str], target: str) -> bool:
        """Whether the words can be a form of this entry. If only its target has a capital, that is a noun or a name."""
        if not (self._is_english and target[0].isupper()):
            return True
        changed = (
            pair for pair in zip(*((word.strip().casefold() for word in one) for one in (words, listed)), strict=True)
        )
        return all(word == lemma or lemma in _singulars(word) for word, lemma in changed)


@lru_cache(_CACHED_WORDS)
def _english_lemmas(word: str) -> list[str]:
    """The word, and what it is a plural or a verb form of. A noun such as building or saw is no verb form."""
    if not word.isalpha() or word in FUNCTION_WORDS or word in AUXILIARIES:
        return [word]
    is_noun = any(one.part_of_speech == "noun" and one.lemma == word for one in lexemes(word))
    verbs = [one.lemma for one in lexemes(word) if one.part_of_speech == "verb" and not is_noun]
    return list(dict.fromkeys([word, *_singulars(word), *verbs]))


def _singulars(word: str) -> list[str]:
    if known := lexemes(word):
        return [one.lemma for one in known if one.part_of_speech == "noun"]
    endings = (("s", ""), ("es", ""), ("ies", "y"))
    stems = [word.removesuffix(old) + new for old, new in endings if word.endswith(old) and not word.endswith("ss")]
    return [stem for stem in stems if len(stem) >= _MIN_LENGTH]


def _stemmer(language: str) -> Callable[[str], str] | None:
    name = Locale("en").languages.get(language, "").lower().partition(" ")[0]
    if name not in snowballstemmer.algorithms():
        return None
    stemmer, lock = snowballstemmer.stemmer(name), Lock()  # it keeps its state between calls

    @lru_cache(_CACHED_WORDS)
    def stem(word: str) -> str:
        with lock:
            result: str = stemmer.stemWord(word.lower())
        return (result if len(result) >= _MIN_LENGTH else word).casefold()

    return stem
