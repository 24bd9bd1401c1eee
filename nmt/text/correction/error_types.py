"""Classify edits into ERRANT's main error types (Bryant et al., 2017), by rules and a lexicon.

ERRANT tags both sentences with spaCy. Here the words' possible parts of speech, and their neighbors, stand in for that.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein, Prefix

from nmt.text.correction import english
from nmt.text.correction.alignment import is_reordering
from nmt.text.correction.edits import Edit
from nmt.text.correction.english import AUXILIARIES, DETERMINERS, MODALS, PREPOSITIONS, PRONOUNS, lexemes
from nmt.text.words import is_punctuation, split_words

# What follows the instruction in a message.
REASONS = {
    "ADJ": "another adjective fits better",
    "ADJ:FORM": "the comparative or superlative has the wrong form",
    "ADV": "check the adverb",
    "CONJ": "check the conjunction",
    "CONTR": "check the contraction",
    "DET": "check the article or determiner",
    "MORPH": "the sentence needs another form of this word",
    "NOUN": "check the noun",
    "NOUN:INFL": "this noun has no such plural",
    "NOUN:NUM": "check whether the noun is singular or plural",
    "NOUN:POSS": "check the possessive",
    "ORTH": "check the capital letters and spaces",
    "OTHER": "check the wording",
    "PART": "check the verb's particle",
    "PREP": "check the preposition",
    "PRON": "check the pronoun",
    "PUNCT": "check the punctuation",
    "SPELL": "the word is misspelled",
    "VERB": "check the verb",
    "VERB:FORM": "the verb needs another form here",
    "VERB:INFL": "this verb has no such form",
    "VERB:SVA": "the verb must agree with its subject",
    "VERB:TENSE": "check the tense",
    "WO": "the words are in the wrong order",
}
_CONTEXT_CHARACTERS, _MAX_QUOTED = 60, 40
_PLACES = ("home", "school", "bed", "market", "class")  # after to, these are seldom verbs
_OPEN_CLASSES = ("noun", "verb", "adj", "adv")
_BEFORE_VERBS = AUXILIARIES | {"to", "not", "n't", "i", "you", "he", "she", "it", "we", "they", "who", "which", "that"}


class _Context(NamedTuple):
    previous: str  # lowercase words, or "" at an edge
    following: str

    @property
    def expects_verb(self) -> bool:
        is_coordinated = self.previous in ("and", "but", "or") and self.following in ("to", *PRONOUNS, *DETERMINERS)
        return self.previous in _BEFORE_VERBS or self.following in english.ARTICLES or is_coordinated


def explain_edits(source: str, edits: Sequence[Edit], language: str | None = None) -> list[Edit]:
    """Fill in each edit's `type` and `message`. `language` is a code such as en or pt-BR, or None if unknown."""
    is_english = bool(edits) and has_english(" ".join([source, *(edit.correction for edit in edits)]), language)
    explained = []
    for edit in edits:
        left = source[max(edit.start - _CONTEXT_CHARACTERS, 0) : edit.start]
        right = source[edit.end : edit.end + _CONTEXT_CHARACTERS]
        kind = classify(edit.original, edit.correction, left, right, is_english)
        explained.append(replace(edit, type=kind, message=describe(kind, edit.original, edit.correction)))
    return explained


def has_english(text: str, language: str | None = None) -> bool:
    return language.lower().startswith("en") if language else english.is_english(_words(text))


def describe(kind: str, original: str, correction: str) -> str:
    """One line that says what to change, and why."""
    old, new = _quote(original), _quote(correction)
    if old or new:
        instruction = f"Change {old} to {new}" if old and new else f"Add {new}" if new else f"Remove {old}"
    else:
        instruction = "Add a space" if len(correction) > len(original) else "Remove the space"
    return f"{instruction}: {REASONS[kind]}."


def classify(original: str, correction: str, left: str, right: str, is_english: bool) -> str:
    """`left` and `right` are the text around the edit. Other languages get ORTH, PUNCT, WO, SPELL or OTHER."""
    if "".join(original.lower().split()) == "".join(correction.lower().split()):
        return "ORTH"
    old, new = _words(original.lower()), _words(correction.lower())
    if is_reordering(old, new):
        return "WO"
    before, after = _words(left.lower())[-1:], _words(right.lower())[:1]
    while old and new and old[-1] == new[-1]:  # such as a word whose case changes because of its new neighbor
        after = [old.pop(), new.pop()]
    while old and new and old[0] == new[0]:
        before = [old.pop(0), new.pop(0)]
    if all(map(is_punctuation, old + new)):
        return "PUNCT"
    if is_english:
        return _classify_english(old, new, _Context(*(side[0] if side else "" for side in (before, after))))
    return "SPELL" if len(old) == len(new) == 1 and _is_similar(old[0], new[0]) else "OTHER"


def _classify_english(old: list[str], new: list[str], context: _Context) -> str:
    if not (old and new):
        return _classify_one_side(old + new, context)
    if len(old) == len(new) == 1:
        return _classify_replacement(old[0], new[0], context)
    if old[-1] in ("'s", "'") or new[-1] in ("'s", "'"):
        if {old[0], new[0]} & (PRONOUNS | {"that", "let"}):
            return "CONTR" if old[0] == new[0] else "OTHER"
        return "NOUN:POSS" if lexemes(old[0]) or old[0].startswith(new[0]) else "OTHER"
    if "n't" in old + new and "not" in old + new:
        return "CONTR"
    if len(old) == 1 and old[0].endswith("nt") and new[1:] == ["n't"]:  # dont
        return "CONTR" if old[0][:-2] == new[0] else _classify_replacement(old[0][:-2], new[0], context)
    shared = {one.part_of_speech for one in english.shared_lexemes(old[-1], new[-1])}
    helpers = {*old[:-1], *new[:-1]}
    if "verb" in shared and helpers <= AUXILIARIES | {"to"}:
        return "VERB:FORM" if "to" in helpers else "VERB:TENSE"
    if AUXILIARIES.issuperset(old + new):
        return "VERB:TENSE"
    return "ADJ:FORM" if shared & {"adj", "adv"} and helpers <= {"more", "most"} else "OTHER"


def _classify_one_side(words: list[str], context: _Context) -> str:
    """For words that are missing or unnecessary."""
    if AUXILIARIES.issuperset(words):
        is_auxiliary = words[-1] in MODALS or _tags(context.following, "verb") & {"VBG", "VBN"}
        return "VERB:TENSE" if is_auxiliary else "VERB"
    if len(words) > 1:
        return "PREP" if PREPOSITIONS.issuperset(words) else "OTHER"
    (word,) = words
    if word in english.CLITICS:
        return "NOUN:POSS" if word == "'s" and context.previous not in PRONOUNS else "CONTR"
    if word == "to" and "VB" in _tags(context.following, "verb") and context.following not in _PLACES:
        return "VERB:FORM"
    return next(iter(_classes(word, context)), "OTHER")


def _classify_replacement(old: str, new: str, context: _Context) -> str:
    if {old, new} & english.CLITICS.keys():
        is_expansion = new in english.CLITICS.get(old, ()) or old in english.CLITICS.get(new, ())
        return "CONTR" if is_expansion else "NOUN:POSS" if {old, new} <= {"'s", "'", "s"} else "OTHER"
    if shared := {one.part_of_speech: one for one in english.shared_lexemes(old, new)}:
        if "noun" in shared and not ("verb" in shared and (context.expects_verb or old in AUXILIARIES)):
            return "NOUN:NUM"
        return _classify_verb_forms(shared["verb"], old, new, context) if "verb" in shared else "ADJ:FORM"
    if old.isalpha() and not english.is_known(old):
        if kind := _classify_overregularized(old, new):
            return kind
        if _is_similar(old, new):
            return "SPELL"
    if {old, new} <= AUXILIARIES:
        return "VERB:TENSE" if {old, new} & MODALS or _tags(context.following, "verb") & {"VBN", "VBG"} else "VERB"
    is_closed = {old, new} & english.FUNCTION_WORDS
    if not is_closed and len(stem := old[: Prefix.similarity(old, new)]) >= max(min(len(old), len(new)) - 2, 4):
        return "MORPH" if english.is_known(new) and new != stem + "s" else "NOUN:NUM" if new == stem + "s" else "SPELL"
    if shared_classes := [one for one in _classes(new, context) if one in _classes(old, context)]:
        return shared_classes[0]
    return "SPELL" if Levenshtein.distance(old, new) == 1 and min(len(old), len(new)) > 2 else "OTHER"


def _classify_verb_forms(verb: english.Lexeme, old: str, new: str, context: _Context) -> str:
    tags = verb.tags(old), verb.tags(new)
    if {old, new} == {"was", "were"} or {old, new} <= {"am", "is", "are"}:
        return "VERB:SVA"
    is_non_finite = any(one <= {"VBG", "VBN", "VB"} for one in tags)
    if is_non_finite or context.previous in AUXILIARIES | {"to"}:
        return "VERB:FORM"
    return "VERB:TENSE" if any("VBD" in one for one in tags) else "VERB:SVA"


def _classify_overregularized(old: str, new: str) -> str | None:
    if not (lexeme := english.overregularized(old, new)) or old[-2:] == new[-2:]:  # as in stoped, a spelling error
        return None
    return {"noun": "NOUN:INFL", "verb": "VERB:INFL"}.get(lexeme.part_of_speech, "ADJ:FORM")


def _classes(word: str, context: _Context) -> list[str]:
    """The types that name a word's possible parts of speech, the likeliest first."""
    if word == "that":
        return ["PREP", "PRON", "DET"]  # ERRANT counts a subordinating conjunction as a preposition
    closed = {
        "DET": word in DETERMINERS,
        "PART": word in ("up", "out", "off", "down") and bool(_tags(context.previous, "verb")),
        "PREP": word in PREPOSITIONS or word in english.SUBORDINATORS,
        "PRON": word in PRONOUNS or word in ("this", "these", "those"),
        "CONJ": word in english.CONJUNCTIONS,
    }
    found = {one.part_of_speech for one in lexemes(word)}
    order = ("verb", *_OPEN_CLASSES) if context.expects_verb else _OPEN_CLASSES
    return [name for name, has in closed.items() if has] or [name.upper() for name in order if name in found]


def _tags(word: str, part_of_speech: str) -> set[str]:
    return {tag for one in lexemes(word) if one.part_of_speech == part_of_speech for tag in one.tags(word)}


def _is_similar(old: str, new: str) -> bool:
    return Levenshtein.normalized_similarity(old, new) >= 0.5 or sorted(old) == sorted(new)


def _words(text: str) -> list[str]:
    words = filter(None, map(str.strip, split_words(text.replace("’", "'"))))
    return [part for word in words for piece in _split_at_hyphens(word) for part in english.split_clitic(piece)]


def _split_at_hyphens(word: str) -> list[str]:
    return word.replace("-", " - ").split()


def _quote(text: str) -> str:
    text = " ".join(text.split())
    return text and f"“{text if len(text) <= _MAX_QUOTED else text[: _MAX_QUOTED - 1] + '…'}”"
