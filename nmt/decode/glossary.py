"""Finding a glossary's terms in a source, and spelling their targets in a model's tokens."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

from nmt.data.glossary import Entry, tidy
from nmt.data.tokenizer import Tokenizer
from nmt.data.words import RUN, is_inside_a_word
from nmt.errors import UserError
from nmt.models.ensemble import EnsembleSpec

Probe = tuple[tuple[int, ...], ...]  # a short source, in the ids of each source tokenizer
_Words = tuple[str, ...]  # each with one space before it, if it had any
_NEUTRAL_SOURCES = 32
_SPACE_MARKS = ("▁", "Ġ")  # SentencePiece's, and byte-level BPE's
_FOLLOWED_BY_A_SPACE = ".,;:!?)"
_INVISIBLE = regex.compile(r"\p{Cf}")  # such as a soft hyphen, or a space without width
_SPACED_RUN = regex.compile(rf"\s*(?:{RUN.pattern})", RUN.flags)
_PLAIN_MARKS = str.maketrans("’\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "'--")


class Term(NamedTuple):
    text: str
    spaced: list[int]  # its tokens after a space
    bare: list[int]  # and after a mark, such as a bracket or an apostrophe
    needs_a_start: bool  # it begins with a letter, so a letter may not come just before
    needs_an_end: bool
    probe: Probe = ()  # the source term alone
    times: int = 1  # that the source has it


class Background(NamedTuple):
    """What the placing of any term needs. The masks are [vocabulary]."""

    ends_a_word: np.ndarray  # a word that comes before this token is whole
    allows_a_start: np.ndarray  # one that comes straight after it is whole
    neutral: tuple[Probe, ...]  # sources with nothing in common


class Glossary:
    def __init__(self, entries: Sequence[Entry], spec: EnsembleSpec, source_prefix: str) -> None:
        self.made_of, source = (entries, source_prefix), spec.tokenizers.source
        self.has_matched = False

        def probes(texts: Sequence[str]) -> list[Probe]:
            sides = (one.encode([source_prefix + text for text in texts]) for one in (source, *spec.other_sources))
            return [tuple(map(tuple, ids)) for ids in zip(*sides, strict=True)]

        spread = np.linspace(0, source.vocabulary.size, _NEUTRAL_SOURCES, endpoint=False, dtype=int)
        self.background = Background(*_word_edges(spec), tuple(probes(source.decode(spread[:, None].tolist()))))
        terms, sources = _spell(entries, spec.tokenizers.target), [entry.source for entry in entries]
        self.background.ends_a_word[[term.spaced[0] for term in terms.values()]] = True  # whatever its piece is
        self._terms = {
            entry.source: terms[entry.target]._replace(probe=probe)
            for entry, probe in zip(entries, probes(sources), strict=True)
        }
        self._by_words: dict[_Words, dict[_Words, Entry]] = defaultdict(dict)  # in lower case, then as written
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

    def find(self, line: str) -> list[tuple[int, Term]]:
        """Where each term starts in the line, from left to right. Of two that overlap, the longer wins."""
        words = _words(line)
        matches = [
            (start, length, entry)
            for start, word in enumerate(words)
            for length in self._lengths.get(word.lstrip().casefold(), ())
            if start + length <= len(words) and (entry := self._entry(_unspaced(words[start : start + length])))
        ]
        if not matches:
            return []
        self.has_matched = True
        offsets = [run.start() for run in RUN.finditer(_INVISIBLE.sub("", line))]
        is_taken, found = [False] * len(words), []
        for start, length, entry in sorted(matches, key=lambda match: (-match[1], -len(match[2].source))):
            if not any(is_taken[start : start + length]):
                is_taken[start : start + length] = [True] * length
                found.append((offsets[start], self._terms[entry.source]))
        return sorted(found)

    def _entry(self, words: _Words) -> Entry | None:
        """The one in the same letter case, or else in any. But US is not us."""
        if not (spellings := self._by_words.get(_folded(words))):
            return None
        return spellings.get(words) or next((one for one in spellings.values() if not one.source.isupper()), None)


def merge_repeats(terms: Sequence[Term]) -> list[Term]:
    times = Counter(term.text for term in terms)
    return [term._replace(times=times.pop(term.text)) for term in terms if term.text in times]


def _words(text: str) -> _Words:
    if not text.isascii():
        text = _INVISIBLE.sub("", text).translate(_PLAIN_MARKS)
    return tuple(" " * run[0].isspace() + tidy(run) for run in _SPACED_RUN.findall(text))


def _unspaced(words: _Words) -> _Words:
    return words[0].lstrip(), *words[1:]


def _folded(words: _Words) -> _Words:
    return tuple(map(str.casefold, words))


def _spell(entries: Sequence[Entry], tokenizer: Tokenizer) -> dict[str, Term]:
    texts = list(dict.fromkeys(entry.target for entry in entries))
    spaced, bare = (_tokens_after(anchor, texts, tokenizer) for anchor in ("a ", "("))
    lost = {text for text, ids in zip(texts, spaced, strict=True) if not ids}
    if refused := [entry for entry in entries if entry.target in lost]:
        others = f", nor {len(refused) - 1} later ones" if len(refused) > 1 else ""
        raise UserError(
            f"{refused[0].place}: this model's vocabulary cannot write the term {refused[0].target!r}{others}; "
            "spell it in other characters, or take it out"
        )
    return {
        text: Term(text, one, other or one, is_inside_a_word(text[0]), is_inside_a_word(text[-1]))
        for text, one, other in zip(texts, spaced, bare, strict=True)
    }


def _tokens_after(anchor: str, texts: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each text's own tokens where it follows the anchor, or none if they do not give it back."""
    start, banned = tokenizer.encode([anchor.rstrip()])[0], {*tokenizer.vocabulary.banned, tokenizer.vocabulary.eos}
    tails = [ids[len(start) :] for ids in tokenizer.encode([anchor + text for text in texts])]
    opening = tokenizer.decode([start])[0] + anchor[1:]
    return [
        ids if written == opening + text and banned.isdisjoint(ids) else []
        for text, ids, written in zip(texts, tails, tokenizer.decode([start + ids for ids in tails]), strict=True)
    ]


def _word_edges(spec: EnsembleSpec) -> tuple[np.ndarray, np.ndarray]:
    """By what each token writes after a word. One that writes nothing, or part of a character, is no edge."""
    tokenizer, vocabulary = spec.tokenizers.target, spec.tokenizers.target.vocabulary
    ends_a_word, allows_a_start = np.zeros((2, vocabulary.size), dtype=bool)
    (start,) = tokenizer.encode(["a"])
    opening, *texts = tokenizer.decode([start, *([*start, token] for token in range(vocabulary.size))])
    for token, text in enumerate(texts):
        if own := text[len(opening) :] or " " * (spec.target_pieces.get(token) in _SPACE_MARKS):
            ends_a_word[token] = _is_an_edge(own[0])
            allows_a_start[token] = _is_an_edge(own[-1]) and own[-1] not in _FOLLOWED_BY_A_SPACE
    ends_a_word[vocabulary.eos] = allows_a_start[[vocabulary.bos, *vocabulary.lead]] = True
    return ends_a_word, allows_a_start


def _is_an_edge(character: str) -> bool:
    return character != "\N{REPLACEMENT CHARACTER}" and not is_inside_a_word(character)
