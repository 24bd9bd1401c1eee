"""An English lexicon: the closed word classes, and the inflections of nouns, verbs, adjectives and adverbs."""

import csv
import gzip
from collections import defaultdict
from functools import cache
from importlib.metadata import distribution
from typing import NamedTuple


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
CONJUNCTIONS = _words("and or but nor so yet because although though if unless whether while whereas when where")
MODALS = _words("can could may might must shall should will would ought cannot")
FUNCTION_WORDS = DETERMINERS | PREPOSITIONS | PRONOUNS | CONJUNCTIONS | MODALS | _words("not how why")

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


def lexemes(word: str) -> list[Lexeme]:
    """Every lexeme that has this form. Case matters: names are capitalized, and other words are not."""
    return _lexemes_by_form().get(word, [])


def is_known(word: str) -> bool:
    return word in FUNCTION_WORDS or word in _lexemes_by_form()


@cache
def _lexemes_by_form() -> dict[str, list[Lexeme]]:
    # Importing lemminflect would also import any installed spaCy, which takes seconds. Only its table is needed.
    table = distribution("lemminflect").locate_file("lemminflect/resources/infl_lu.csv.gz")
    by_form = defaultdict(list)
    with gzip.open(str(table), "rt", encoding="utf-8") as file:
        entries = [Lexeme("be", "verb", _BE), *map(_parse_row, csv.reader(file))]
    for lexeme in entries:
        for word in {word for spellings in lexeme.forms.values() for word in spellings}:
            by_form[word].append(lexeme)
    return dict(by_form)


def _parse_row(row: list[str]) -> Lexeme:
    lemma, part_of_speech, *columns = row
    cells = zip(_TAGS[part_of_speech], [lemma, *columns], strict=False)
    forms = {tag: tuple(cell.split("/")) for tag, cell in cells if cell}
    if "VBD" in forms:
        forms = {"VBP": (lemma,), "VBN": forms["VBD"]} | forms
    return Lexeme(lemma, part_of_speech, forms)
