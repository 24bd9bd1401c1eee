"""Finding a glossary's terms in a source."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.terms import Probe, Term, spell, word_edges
from nmt.errors import UserError
from nmt.io.glossary import GlossaryEntry, normalize_term
from nmt.text.normalization import INVISIBLE
from nmt.text.sentences import Range
from nmt.text.words import RUN

_Words = tuple[str, ...]  # each with one space before it, if it had any
_NEUTRAL_SOURCES = 32
_SPACED_RUN = regex.compile(rf"\s?(?:{RUN.pattern})", RUN.flags)
_PLAIN_MARKS = str.maketrans("’\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "'--")


class Background(NamedTuple):
    """What the placing of any term needs. The masks have a byte for each token, so that it can be hashed."""

    ends_a_word: bytes  # a word that comes before this token is whole
    allows_a_start: bytes  # one that comes straight after it is whole
    neutral: tuple[Probe, ...]  # sources with nothing in common


class Glossary:
    def __init__(self, entries: Sequence[GlossaryEntry], spec: EnsembleSpec, source_prefix: str) -> None:
        self.made_of, source = (entries, source_prefix), spec.tokenizers.source
        self.has_matched = False

        def probes(texts: Sequence[str]) -> list[Probe]:
            sides = (one.encode([source_prefix + text for text in texts]) for one in (source, *spec.other_sources))
            return [tuple(map(tuple, ids)) for ids in zip(*sides, strict=True)]

        spread = np.linspace(0, source.vocabulary.size, _NEUTRAL_SOURCES, endpoint=False, dtype=int)
        neutral = tuple(probes(source.decode(spread[:, None].tolist())))
        terms, sources = spell(entries, spec.tokenizers.target), [entry.source for entry in entries]
        ends_a_word, allows_a_start = map(np.copy, word_edges(spec.tokenizers.target))  # type: ignore[arg-type]
        ends_a_word[[term.spaced[0] for term in terms.values()]] = True  # whatever it writes by itself
        self.background = Background(ends_a_word.tobytes(), allows_a_start.tobytes(), neutral)
        self._terms = {
            entry.source: terms[entry.target]._replace(probe=probe)
            for entry, probe in zip(entries, probes(sources), strict=True)
        }
        self._by_words: dict[_Words, dict[_Words, GlossaryEntry]] = defaultdict(dict)  # in lower case, then as written
        self._lengths: dict[str, set[int]] = defaultdict(set)  # of the terms that start with a word
        for entry in entries:
            if not (words := _words(entry.source)):
                raise UserError(f"{entry.place} has a source term of invisible characters; take it out")
            folded = _folded(words := _unspaced(words))
            self._lengths[folded[0]].add(len(words))
            if (earlier := self._by_words[folded].setdefault(words, entry)).target != entry.target:
                raise UserError(
                    f"{entry.place} gives {entry.source!r} a second target, after {earlier.target!r}; keep one of them"
                )

    def find(self, line: str) -> list[tuple[Range, Term]]:
        """Where each term lies in the line, from left to right. Of two that overlap, the longer wins."""
        words = _words(line)
        matches = [
            (start, length, entry)
            for start, word in enumerate(words)
            for length in self._lengths.get(word.lstrip().casefold(), ())
            if start + length <= len(words)
            and _folded(words[start + length : start + length + 2]) != ("'", "t")  # won't does not hold won
            and (entry := self._entry(_unspaced(words[start : start + length])))
        ]
        if not matches:
            return []
        self.has_matched = True
        runs = [run.span() for run in RUN.finditer(INVISIBLE.sub("", line))]
        offsets = range(len(line)) if line.isprintable() and line.isascii() else _visible_offsets(line)
        is_taken, found = [False] * len(words), []
        for start, length, entry in sorted(matches, key=lambda match: (-match[1], -len(match[2].source))):
            if not any(is_taken[start : start + length]):
                is_taken[start : start + length] = [True] * length
                first, last = offsets[runs[start][0]], offsets[runs[start + length - 1][1] - 1]
                found.append(((first, last + 1), self._terms[entry.source]))
        return sorted(found)

    def _entry(self, words: _Words) -> GlossaryEntry | None:
        """The one in the same letter case, or else in any. But US is not us."""
        if not (spellings := self._by_words.get(_folded(words))):
            return None
        return spellings.get(words) or next((one for one in spellings.values() if not one.source.isupper()), None)


def merge_repeats(terms: Sequence[Term]) -> list[Term]:
    times = Counter(term.text for term in terms)
    return [term._replace(times=times.pop(term.text)) for term in terms if term.text in times]


def _visible_offsets(line: str) -> Sequence[int]:
    hidden = {character.start() for character in INVISIBLE.finditer(line)}
    return [at for at in range(len(line)) if at not in hidden]


def _words(text: str) -> _Words:
    if not (text.isascii() and text.isprintable()):
        text = INVISIBLE.sub("", text).translate(_PLAIN_MARKS)
    return tuple(" " * run[0].isspace() + normalize_term(run) for run in _SPACED_RUN.findall(text))


def _unspaced(words: _Words) -> _Words:
    return words[0].lstrip(), *words[1:]


def _folded(words: _Words) -> _Words:
    return tuple(map(str.casefold, words))
