"""Finding a glossary's source terms in a line, as they are listed or inflected."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import regex

from nmt.decode.glossary.inflection import Inflections
from nmt.errors import UserError
from nmt.io.glossary import GlossaryEntry, normalize_term
from nmt.text.markup.extraction import hide_tags
from nmt.text.normalization import INVISIBLE
from nmt.text.words import WORD_OR_MARK

_Words = tuple[str, ...]  # a word that follows whitespace starts with one space
_Trie = dict[str, Any]  # each next word's trie, and under _ENTRIES, the entries that end here by their words

_ENTRIES = ""
_SPACED_WORD_OR_MARK = regex.compile(rf"\s?(?:{WORD_OR_MARK.pattern})", WORD_OR_MARK.flags)
_TO_ASCII = str.maketrans("’\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "'--")


class TermMatch(NamedTuple):
    start: int  # of the source term, in characters
    end: int
    target: str
    is_inflected: bool = False
    may_be_verb: bool = False  # it is inflected, and its target has a capital, as a German noun does


class Glossary:
    def __init__(self, entries: Sequence[GlossaryEntry], language: str | None) -> None:
        """`language` is that of the source terms, and English by default."""
        self.cache_key, self.has_matched = (entries, language), False
        self._inflections, self._trie = Inflections(language), _Trie()
        for entry in entries:
            if not (words := _split_words(entry.source)):
                raise UserError(f"{entry.place} has a source term of invisible characters; remove it")
            node = self._trie
            for word in (words := _lstrip(words)):
                node = node.setdefault(_space(word) + self._inflections.key(word.lstrip()), {})
            if (earlier := node.setdefault(_ENTRIES, {}).setdefault(words, entry)).target != entry.target:
                raise UserError(
                    f"{entry.place} gives {entry.source!r} a second target, after {earlier.target!r}; keep one of them"
                )

    def find(self, line: str) -> list[TermMatch]:
        """Return the matches from left to right. If two overlap, the longer wins, and then the uninflected one."""
        words = _split_words(line := hide_tags(line))
        if not (matches := [match for start in range(len(words)) for match in self._matches_at(words, start)]):
            return []
        self.has_matched = True
        runs = [run.span() for run in WORD_OR_MARK.finditer(INVISIBLE.sub("", line))]
        hidden = () if line.isprintable() and line.isascii() else {one.start() for one in INVISIBLE.finditer(line)}
        offsets = [offset for offset in range(len(line)) if offset not in hidden] if hidden else range(len(line))
        is_taken, terms = [False] * len(words), []
        matches.sort(key=lambda match: (match[0] - match[1], match[3], -len(match[2].source)))
        for start, end, entry, is_inflected in matches:
            if not any(is_taken[start:end]):
                is_taken[start:end] = [True] * (end - start)
                first, last = offsets[runs[start][0]], offsets[runs[end - 1][1] - 1]
                may_be_verb = (
                    is_inflected and entry.target[0].isupper() and self._inflections.may_be_verb(words[end - 1])
                )
                terms.append(TermMatch(first, last + 1, entry.target, is_inflected, may_be_verb and end - start == 1))
        return sorted(terms)

    def _matches_at(self, words: _Words, start: int) -> Iterator[tuple[int, int, GlossaryEntry, bool]]:
        nodes, end = [self._trie], start
        while nodes and end < len(words):
            space, keys = _space(words[end]) * (end > start), self._inflections.keys(words[end].lstrip())
            nodes, end = [node[space + key] for node in nodes for key in keys if space + key in node], end + 1
            entries = [pair for node in nodes for pair in node.get(_ENTRIES, {}).items()]
            is_whole = entries and _casefold(words[end : end + 2]) != ("'", "t")  # "won" does not match "won't"
            if is_whole and (best := self._best_entry(_lstrip(words[start:end]), entries)):
                yield start, end, *best

    def _best_entry(
        self, words: _Words, entries: list[tuple[_Words, GlossaryEntry]]
    ) -> tuple[GlossaryEntry, bool] | None:
        """Prefer the same form, and then the same case. A term in capitals needs them, so that US does not match us."""
        ranked: list[tuple[bool, bool, int, GlossaryEntry]] = []
        for listed, entry in entries:
            is_inflected, has_its_case = (
                _casefold(listed) != _casefold(words),
                "".join(words).startswith("".join(listed)),
            )
            is_form = not is_inflected or self._inflections.suits(words, listed, entry.target)
            if is_form and (has_its_case or not entry.source.isupper()):
                ranked.append((is_inflected, not has_its_case, len(ranked), entry))
        return (min(ranked)[3], min(ranked)[0]) if ranked else None


def _split_words(text: str) -> _Words:
    if not (text.isascii() and text.isprintable()):
        text = INVISIBLE.sub("", text).translate(_TO_ASCII)
    return tuple(_space(run) + normalize_term(run) for run in _SPACED_WORD_OR_MARK.findall(text))


def _space(word: str) -> str:
    return " " * word[0].isspace()


def _lstrip(words: _Words) -> _Words:
    return words[0].lstrip(), *words[1:]


def _casefold(words: _Words) -> _Words:
    return tuple(map(str.casefold, words))
