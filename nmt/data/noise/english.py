"""The errors that learners of English make. A lexicon and the previous word stand in for a part-of-speech tagger."""

import random
import re

from nmt.data.noise import english_confusions as confusions
from nmt.data.noise.operations import Operation, remove_word, replace_word, substitute, with_initial
from nmt.text.correction.english import (
    AUXILIARIES,
    DETERMINERS,
    FUNCTION_WORDS,
    MODALS,
    PREPOSITIONS,
    Lexeme,
    is_known,
    lexemes,
)

_SUBJECTS = frozenset(["i", "you", "he", "she", "it", "we", "they", "who", "which", "that", "people"])
_BE = frozenset(["am", "is", "are", "was", "were", "be", "been"])
_BEFORE_VERBS = (
    _SUBJECTS | AUXILIARIES | {"to", "not", "also", "never", "often", "always", "don't", "didn't", "doesn't"}
)
_WRONG_FORMS = {  # by Penn Treebank tag
    "VB": ("VBG", "VBG", "VBD", "VBZ"),
    "VBG": ("VB", "VB", "VB", "VBN"),
    "VBN": ("VB", "VB", "VB", "VBG", "VBD"),
}
_EXTRA_PREPOSITIONS = ("to", "to", "of", "for", "about", "in", "with", "on")
_BEFORE_EXTRA_COMMAS = frozenset(["that", "because", "is", "are", "to", "and", "who", "if"])


def is_name(words: list[str], index: int) -> bool:
    """Names get no noise in their letters, so that the model learns to copy them."""
    word = words[index].lstrip()
    return word != word.lower() and word != "I" and not (index == 0 and is_known(word.lower()))


def misspell_by_ear(word: str, rng: random.Random) -> str:
    """Returns the word itself if no rule fits."""
    sites = [(found, others) for pattern, others in confusions.SOUNDS if (found := list(pattern.finditer(word)))]
    if not sites:
        return word
    matches, replacements = rng.choice(sites)
    match = rng.choice(matches)
    return word[: match.start()] + match.expand(rng.choice(replacements)) + word[match.end() :]


def _word(words: list[str], index: int) -> str:
    return words[index].lstrip().lower().replace("’", "'") if 0 <= index < len(words) else ""


def _lexeme(words: list[str], index: int, part_of_speech: str) -> Lexeme | None:
    """The content word at `index`, if it probably has this part of speech."""
    word, previous = _word(words, index), _word(words, index - 1)
    if not word or word in FUNCTION_WORDS or word in AUXILIARIES or is_name(words, index):
        return None
    found = {lexeme.part_of_speech: lexeme for lexeme in reversed(lexemes(word))}
    if "noun" in found and "verb" in found:
        is_participle = word.endswith(("ing", "ed")) and previous not in DETERMINERS
        del found["noun" if previous in _BEFORE_VERBS or is_participle else "verb"]
    return found.get(part_of_speech)


def _inflect(words: list[str], index: int, lexeme: Lexeme, tag: str) -> bool:
    return tag in lexeme.forms and replace_word(words, index, lexeme.forms[tag][0])


def _insert(words: list[str], index: int, word: str) -> bool:
    if not (index < len(words) and words[index][:1].isspace()):
        return False
    if index == 0:
        if is_name(words, 0) or _word(words, 0) == "i":
            return False
        word, words[0] = word.capitalize(), with_initial(words[0], str.lower)
    words.insert(index, f" {word}")
    return True


def _drop(words: list[str], index: int) -> bool:
    return not is_name(words, index) and remove_word(words, index)


def _break_agreement(words: list[str], index: int, rng: random.Random) -> bool:
    word = _word(words, index)
    if _word(words, index - 1) in MODALS | {"to"}:
        return False
    if word in confusions.AGREEMENT:
        return substitute(confusions.AGREEMENT, words, index, rng)
    if not (verb := _lexeme(words, index, "verb")) or not (tags := verb.tags(word)) & {"VBZ", "VBP"}:
        return False
    return _inflect(words, index, verb, "VBP" if "VBZ" in tags else "VBZ")


def _change_tense(words: list[str], index: int, rng: random.Random) -> bool:
    word, following = _word(words, index), _word(words, index + 1)
    if word in ("will", "would", "have", "has") and rng.random() < 0.5:
        return any(one.tags(following) & {"VB", "VBN"} for one in lexemes(following)) and _drop(words, index)
    if word in confusions.TENSES:
        return rng.random() < 0.5 and substitute(confusions.TENSES, words, index, rng)
    if _word(words, index - 1) in AUXILIARIES | {"to"} or not (verb := _lexeme(words, index, "verb")):
        return False
    if "VBD" not in verb.tags(word):
        return bool(verb.tags(word) & {"VBZ", "VBP"}) and rng.random() < 0.4 and _inflect(words, index, verb, "VBD")
    if not word.endswith("ed") and rng.random() < 0.25:  # teached
        return replace_word(words, index, verb.lemma.removesuffix("e") + "ed")
    return _inflect(words, index, verb, rng.choice(("VBP", "VBP", "VBZ")))


def _change_verb_form(words: list[str], index: int, rng: random.Random) -> bool:
    word, previous, draw = _word(words, index), _word(words, index - 1), rng.random()
    if word in _BE and draw < 0.25:  # it very good
        return index > 0 and _drop(words, index)
    if word in ("be", "been", "being"):
        return draw < 0.6 and replace_word(words, index, rng.choice(("be", "been", "being", "is", "are")))
    if not (verb := _lexeme(words, index, "verb")):
        return False
    tags = verb.tags(word)
    if "VB" in tags and previous == "to" and draw < 0.55:  # want go, want going, for going
        if draw > 0.3:
            _inflect(words, index, verb, "VBG")
        return replace_word(words, index - 1, "for") if draw > 0.43 else _drop(words, index - 1)
    if "VB" in tags and previous in MODALS and draw < 0.3:  # must to go, will be go
        return _insert(words, index, rng.choice(("to", "to", "be")))
    if previous in _SUBJECTS and tags & {"VBP", "VBZ", "VBD"}:  # I am agree, they going
        if draw < 0.25:
            return _inflect(words, index, verb, "VBG")
        be = "was" if "VBD" in tags else "is" if "VBZ" in tags else "am" if previous == "i" else "are"
        return draw < 0.55 and _insert(words, index, be)
    if "VBG" in tags and draw < 0.15 and previous not in _BE:  # enjoy to read
        return _inflect(words, index, verb, "VB") and (previous == "to" or _insert(words, index, "to"))
    tag = next((tag for tag in _WRONG_FORMS if tag in tags), None)
    is_non_finite = tag == "VBG" or previous in _BEFORE_VERBS
    return bool(tag and is_non_finite and _inflect(words, index, verb, rng.choice(_WRONG_FORMS[tag])))


def _change_article(words: list[str], index: int, rng: random.Random) -> bool:
    word, previous, draw = _word(words, index), _word(words, index - 1), rng.random()
    if word in confusions.ARTICLES:
        if is_name(words, index) or (word == "the" and rng.random() < 0.35):  # a is the harder one
            return False
        if draw < (0.9 if word == "the" else 0.75 if word == "a" else 0.45):
            return _drop(words, index)
        return substitute(confusions.ARTICLES, words, index, rng)
    starts_phrase = index == 0 or previous in PREPOSITIONS or previous in _BE or _lexeme(words, index - 1, "verb")
    if draw < 0.5 and starts_phrase and (_lexeme(words, index, "noun") or _lexeme(words, index, "adj")):
        return _insert(words, index, "the" if draw < 0.38 else "an" if word[0] in "aeiou" else "a")
    return False


def _change_preposition(words: list[str], index: int, rng: random.Random) -> bool:
    word, following, draw = _word(words, index), _word(words, index + 1), rng.random()
    if word in confusions.PREPOSITIONS:
        if word == "to" and _lexeme(words, index + 1, "verb"):
            return False
        return _drop(words, index) if draw < 0.3 else substitute(confusions.PREPOSITIONS, words, index, rng)
    has_object = (
        following in DETERMINERS or following in ("it", "them", "me", "us") or _lexeme(words, index + 1, "noun")
    )
    if draw < 0.6 and has_object and _lexeme(words, index, "verb"):  # discuss about it
        return _insert(words, index + 1, rng.choice(_EXTRA_PREPOSITIONS))
    return False


def _change_number(words: list[str], index: int, rng: random.Random) -> bool:
    """Learners leave out a plural far more often than they add one."""
    word = _word(words, index)
    if not (noun := _lexeme(words, index, "noun")):
        return False
    if word != noun.lemma:
        return replace_word(words, index, noun.lemma + "'s" * (rng.random() < 0.04))
    if rng.random() > 0.15 or (_lexeme(words, index, "adj") and _word(words, index + 1).isalpha()):
        return False
    plural = noun.forms.get("NNS", (word,))[0]
    return replace_word(words, index, word.removesuffix("s") + "s" if plural == word else plural)


def _change_pronoun(words: list[str], index: int, rng: random.Random) -> bool:
    word, draw = _word(words, index), rng.random()
    if word in ("it", "they", "that", "who", "there", "we", "you", "their") and draw < 0.5:
        return _drop(words, index)
    if word in ("is", "are", "have", "has", "can", "will") and draw < 0.4 and _lexeme(words, index - 1, "noun"):
        is_plural = word in ("are", "have") or _word(words, index - 1).endswith("s")
        return _insert(words, index, "they" if is_plural else "it")  # my friends they are
    return substitute(confusions.PRONOUNS, words, index, rng)


def _confuse(words: list[str], index: int, rng: random.Random) -> bool:
    word = _word(words, index)
    if is_name(words, index) and not word.startswith("i'"):
        return False
    if (word, _word(words, index + 1)) in confusions.JOINED_WORDS:
        words[index : index + 2] = [words[index] + words[index + 1].lstrip()]
        return True
    if word in confusions.WORDS:
        is_frequent = word in ("to", "of", "and", "he", "you", "said")  # or else they would take most of the errors
        return rng.random() < (0.1 if is_frequent else 1) and substitute(confusions.WORDS, words, index, rng)
    if "'" in word[1:]:  # dont, todays, the teacher book
        return replace_word(words, index, word.removesuffix("'s") if rng.random() < 0.3 else word.replace("'", ""))
    return False


def _change_word_form(words: list[str], index: int, rng: random.Random) -> bool:
    word = _word(words, index)
    if len(word) < 4 or word in FUNCTION_WORDS or is_name(words, index):
        return False
    if (adjective := _lexeme(words, index, "adj")) and (tags := adjective.tags(word) & {"JJR", "JJS"}):
        degree = "more" if "JJR" in tags else "most"
        return replace_word(words, index, f"{degree} {rng.choice((word, adjective.lemma))}")
    related = [
        other
        for pair in confusions.DERIVATIONS
        for old, new in (pair, pair[::-1])
        if word.endswith(old) and len(other := word.removesuffix(old) + new) > 3 and (old or rng.random() < 0.3)
        if lexemes(other)
    ]
    return bool(related) and replace_word(words, index, rng.choice(related))


def _change_comma(words: list[str], index: int, rng: random.Random) -> bool:
    word, draw = _word(words, index), rng.random()
    if word == ",":
        is_introductory = index < 6
        return (is_introductory or draw < 0.5) and _word(words, index + 1).isalpha() and remove_word(words, index)
    is_between_words = word.isalpha() and _word(words, index - 1).isalpha()
    if is_inserted := is_between_words and draw < (0.05 if word in _BEFORE_EXTRA_COMMAS else 0.003):
        words.insert(index, ",")
    return is_inserted


def _change_punctuation(words: list[str], index: int, rng: random.Random) -> bool:
    """Quotation marks and brackets stay, since nothing tells where a lost one belongs."""
    word, draw = _word(words, index), rng.random()
    if word in (".", "?") and index == len(words) - 1:
        return draw < 0.07 and (replace_word(words, index, ".") or remove_word(words, index))
    if word == ";":
        return replace_word(words, index, ",")
    is_compound = re.fullmatch(r"[a-z]+(-[a-z]+)+", words[index].lstrip())
    return bool(is_compound) and draw < 0.4 and replace_word(words, index, word.replace("-", " "))


def _change_case(words: list[str], index: int, rng: random.Random) -> bool:
    word = words[index].lstrip()
    if word in ("I", "I'm") or (index == 0 and word.istitle()):
        probability = 1.0
    else:
        probability = 0.15 if word.istitle() else 0.005 * word.islower()
    if is_changed := rng.random() < probability:
        words[index] = with_initial(words[index], str.swapcase)
    return is_changed


# By option of NoiseConfig. The last three replace the operations that any language has.
OPERATIONS: dict[str, Operation] = {
    "agreement": _break_agreement,
    "tense": _change_tense,
    "verb_form": _change_verb_form,
    "article": _change_article,
    "preposition": _change_preposition,
    "noun_number": _change_number,
    "pronoun": _change_pronoun,
    "confusion": _confuse,
    "comma": _change_comma,
    "inflection": _change_word_form,
    "punctuation": _change_punctuation,
    "case": _change_case,
}
