"""Character coverage for each language: finding the lines whose script a vocabulary lacks.

SentencePiece drops the rarest 0.05% of all characters, which can be most of a small language. Languages are told
apart by script, so this also finds one that shares a file with others.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

_MAX_MISSING_FRACTION = 0.01  # of the characters in a script's lines
# A script in under a quarter of the lines is a language, and not stray names or loanwords, if it has this many lines
# and this fraction of their characters.
_MIN_LINES, _MIN_DENSITY = 50, 0.03


@dataclass
class Uncovered:
    """The lines of the languages that a vocabulary covers badly."""

    lines: list[str] = field(default_factory=list)
    characters: Counter[str] = field(default_factory=Counter)  # all that it lacks in those lines
    letters: set[str] = field(default_factory=set)  # those of them that belong to the languages' scripts


def find_uncovered(texts: Iterable[Sequence[str]], known: Collection[str]) -> Uncovered:
    """Each of the `texts` is one side of a corpus, and is judged alone. `known` characters have pieces."""
    result = Uncovered()
    for lines in texts:
        scripts = defaultdict[str, set[str]](set)
        for character in set().union(*lines):
            if unicodedata.category(character)[0] in "LM":
                scripts[_script(character)].add(character)
        if letters := {one for script in scripts.values() if _is_badly_covered(script, known, lines) for one in script}:
            result.lines += filter(_any_of(letters).search, lines)
            result.letters |= letters.difference(known)
    for character, count in Counter("".join(result.lines)).items():
        # A space is spelled ▁, and a model should not learn to write control characters.
        if character not in known and character != " " and unicodedata.category(character) != "Cc":
            result.characters[character] = count
    return result


def _script(letter: str) -> str:
    """The first word of its name, such as CYRILLIC. Latin is split by code page, which sets Czech apart from German."""
    name = unicodedata.name(letter, "").partition(" ")[0]
    return f"{name} {ord(letter) // 128}" if name == "LATIN" else name


def _is_badly_covered(script: set[str], known: Collection[str], corpus: Sequence[str]) -> bool:
    if not (missing := script.difference(known)):
        return False
    lines = list(filter(_any_of(script).search, corpus))

    def fraction(characters: set[str]) -> float:
        return sum(map(len, map(_any_of(characters).findall, lines))) / sum(map(len, lines))

    return fraction(missing) > _MAX_MISSING_FRACTION and (
        4 * len(lines) >= len(corpus) or (len(lines) >= _MIN_LINES and fraction(script) >= _MIN_DENSITY)
    )


def _any_of(letters: set[str]) -> re.Pattern[str]:
    return re.compile(f"[{''.join(letters)}]")
