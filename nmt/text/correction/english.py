"""An English lexicon: the closed word classes, and the inflections of nouns, verbs, adjectives and adverbs."""

import gzip
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import OSA, JaroWinkler


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARTICLES = _words("a an the")
DETERMINERS = ARTICLES | _words(
    "this that these those my your his her its our their each every either neither some any no all both another"
)
PREPOSITIONS = _words(
    "about above across after against along among amongst around as at before behind below beneath beside besides "
    "between beyond by despite down during except for from in inside into like near of off on onto out outside over "
    "per since than through throughout till to toward towards under underneath unlike until up upon via with within "
    "without"
)
PRONOUNS = _words(
    "i me mine myself you yours yourself yourselves he him himself she hers herself it itself we us ours ourselves "
    "they them theirs themselves who whom whose which what whoever whatever whichever there oneself someone somebody "
    "something anyone anybody anything everyone everybody everything nobody nothing none"
)
SUBORDINATORS = _words("because although though if unless whether while whereas")
CONJUNCTIONS = SUBORDINATORS | _words("and or but nor so yet when where")
MODALS = _words("can could may might must shall should will would ought cannot")
FUNCTION_WORDS = DETERMINERS | PREPOSITIONS | PRONOUNS | CONJUNCTIONS | MODALS | _words("not how why")
AUXILIARIES = MODALS | _words("be am is are was were been being have has had having do does did")
# What the table of inflections may lack.
_OTHER_WORDS = _words(
    "many much more most few fewer less least several such other others enough one two three four five six seven eight "
    "nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty "
    "sixty seventy eighty ninety hundred thousand million billion"
)

# The contracted ends of words, with what each may stand for.
CLITICS = {
    "n't": ("not",),
    "'s": ("is", "has", "us"),
    "'d": ("would", "had"),
    "'ll": ("will", "shall"),
    "'re": ("are",),
    "'ve": ("have",),
    "'m": ("am",),
}
CONTRACTED_MODALS = {"ca": "can", "wo": "will", "sha": "shall"}  # before n't

_MIN_KNOWN_FRACTION = 0.5
_MAX_NEAREST = 6
_REGULAR_ENDINGS = {"noun": ("s",), "verb": ("ed",), "adj": ("er", "est"), "adv": ("er", "est")}
# The Penn Treebank tags of a row's lemma, and of its further columns.
_TAGS = {
    "noun": ("NN", "NNS"),
    "verb": ("VB", "VBD", "VBN", "VBG", "VBZ"),
    "adj": ("JJ", "JJR", "JJS"),
    "adv": ("RB", "RBR", "RBS"),
}
_BE = {
    "VB": ("be",),
    "VBP": ("are", "am"),
    "VBZ": ("is",),
    "VBD": ("was", "were"),
    "VBN": ("been",),
    "VBG": ("being",),
}


class Lexeme(NamedTuple):
    lemma: str
    part_of_speech: str  # noun, verb, adj or adv
    forms: dict[str, tuple[str, ...]]  # spellings by Penn Treebank tag, the usual one first

    def tags(self, word: str) -> set[str]:
        return {tag for tag, spellings in self.forms.items() if word in spellings}


@lru_cache(100_000)
def lexemes(word: str) -> list[Lexeme]:
    """Every lexeme that has this form. Case matters: names are capitalized, and other words are not."""
    be = Lexeme("be", "verb", _BE)
    rows = dict.fromkeys(_rows_by_form().get(word, "").splitlines())
    return [lexeme for lexeme in (be, *map(_parse_row, rows)) if lexeme.tags(word)]


def shared_lexemes(one: str, other: str) -> list[Lexeme]:
    return [lexeme for lexeme in lexemes(one) if lexeme.tags(other)]


def overregularized(word: str, form: str) -> Lexeme | None:
    """The lexeme of `form`, if `word` gives it a regular ending instead, as childs, teached and gooder do."""
    for lexeme in lexemes(form):
        lemma, endings = lexeme.lemma, _REGULAR_ENDINGS[lexeme.part_of_speech]
        stems = (lemma, lemma.removesuffix("e"), lemma + lemma[-1], form)
        if any(word == stem + ending for stem in stems for ending in endings):
            return lexeme
    return None


def is_known(word: str) -> bool:
    return word in FUNCTION_WORDS or word in AUXILIARIES or word in _OTHER_WORDS or bool(lexemes(word))


def nearest_words(word: str) -> list[str]:
    """A few lowercase words that are two edits away or less (three, for a long word), the nearest first."""
    found = process.extract(word, _vocabulary(), scorer=OSA.distance, limit=None, score_cutoff=2 + (len(word) > 7))
    ranked = sorted((distance, -JaroWinkler.similarity(word, other), other) for other, distance, _ in found if distance)
    return [other for *_, other in ranked[:_MAX_NEAREST]]


@cache
def _vocabulary() -> list[str]:
    return sorted({*filter(str.islower, _rows_by_form()), *FUNCTION_WORDS, *AUXILIARIES, *_OTHER_WORDS})


def is_english(words: Iterable[str]) -> bool:
    """Whether the lexicon has most of these words. Short ones count for less, since many languages share them."""
    sizes = {
        word: count * min(len(word), 4) for word, count in Counter(map(str.lower, words)).items() if word.isalpha()
    }
    return sum(size for word, size in sizes.items() if is_known(word)) > _MIN_KNOWN_FRACTION * sum(sizes.values())


def split_clitic(word: str) -> list[str]:
    """Split a contraction or a possessive as the Penn Treebank does: "don't" gives do and n't."""
    plain = word.replace("’", "'").lower()
    clitic = next((clitic for clitic in CLITICS if plain.endswith(clitic) and plain != clitic), None)
    return [word[: -len(clitic)], word[-len(clitic) :]] if clitic else [word]


def expansions(word: str) -> list[tuple[str, str]]:
    """The pairs of words that a lowercase contraction may stand for."""
    stem, *clitics = split_clitic(word.replace("’", "'"))
    return [(CONTRACTED_MODALS.get(stem, stem), full) for clitic in clitics for full in CLITICS[clitic]]


@cache
def _rows_by_form() -> dict[str, str]:
    """The table's rows that hold each word. They are parsed on demand, so that the first correction is quick."""
    # Importing lemminflect would also import any installed spaCy, which takes seconds. Only its table is needed.
    table = distribution("lemminflect").locate_file("lemminflect/resources/infl_lu.csv.gz")
    by_form: dict[str, str] = {}
    for row in gzip.decompress(Path(str(table)).read_bytes()).decode().splitlines(keepends=True):
        lemma, _, forms = row.split(",", 2)
        for word in (lemma, *forms.replace(",", " ").replace("/", " ").split()):
            by_form[word] = by_form.get(word, "") + row
    return by_form


def _parse_row(row: str) -> Lexeme:
    lemma, part_of_speech, *columns = row.split(",")
    cells = zip(_TAGS[part_of_speech], [lemma, *columns], strict=False)
    forms = {tag: tuple(cell.split("/")) for tag, cell in cells if cell}
    if "VBD" in forms:
        forms = {"VBP": (lemma,), "VBN": forms["VBD"]} | forms
    return Lexeme(lemma, part_of_speech, forms)
