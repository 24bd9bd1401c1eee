"""A glossary for one model: tokenizing its target terms, and finding its source terms in a line."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import regex

from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.processing.direction import Direction
from nmt.decode.processing.segmented import reject_subwords
from nmt.decode.terms import Probe, Term, VocabularyMasks
from nmt.errors import UserError
from nmt.io.glossary import GlossaryEntry, normalize_term
from nmt.text.normalization import INVISIBLE
from nmt.text.sentences import Range
from nmt.text.words import WORD_OR_MARK, as_whole_words, is_inside_a_word

TermMatch = tuple[Range, Term]
_Words = tuple[str, ...]  # a word that follows whitespace starts with one space

_BASELINE_PROBES = 32
_SPACED_WORD_OR_MARK = regex.compile(rf"\s?(?:{WORD_OR_MARK.pattern})", WORD_OR_MARK.flags)
_TO_ASCII = str.maketrans("’\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "'--")
_SPACE_TOKENS = ("▁", "Ġ")  # of SentencePiece and byte-level BPE
_FOLLOWED_BY_SPACE = ".,;:!?)"


class Glossary:
    def __init__(
        self, entries: Sequence[GlossaryEntry], spec: EnsembleSpec, source_prefix: str, direction: Direction
    ) -> None:
        reject_subwords(spec, "glossary")
        self.cache_key, self.has_matched = (entries, source_prefix, direction.languages), False
        source, prompt = direction.tokenizers.source, direction.tokenizers.target.vocabulary.decoder_prompt()

        def probes(texts: Sequence[str]) -> list[Probe]:
            sides = (one.encode([source_prefix + text for text in texts]) for one in (source, *direction.other_sources))
            return [(prompt, *map(tuple, ids)) for ids in zip(*sides, strict=True)]

        spread = np.linspace(0, source.vocabulary.size, _BASELINE_PROBES, endpoint=False, dtype=int)
        baseline = tuple(probes(source.decode(spread[:, None].tolist())))
        terms, sources = _tokenize_targets(entries, spec.tokenizers.target), [entry.source for entry in entries]
        ends_word, allows_word_start = map(np.copy, _word_boundaries(spec.tokenizers.target))  # type: ignore[arg-type]
        ends_word[[term.spaced[0] for term in terms.values()]] = True  # even if the token alone decodes to nothing
        self.masks = VocabularyMasks(ends_word.tobytes(), allows_word_start.tobytes(), baseline)
        self._terms = {
            entry.source: terms[entry.target]._replace(probe=probe)
            for entry, probe in zip(entries, probes(sources), strict=True)
        }
        self._entries: dict[_Words, dict[_Words, GlossaryEntry]] = defaultdict(dict)  # case-folded, then as written
        self._lengths: dict[str, set[int]] = defaultdict(set)  # first word -> the terms' lengths in words
        for entry in entries:
            if not (words := _split_words(entry.source)):
                raise UserError(f"{entry.place} has a source term of invisible characters; remove it")
            folded = _casefold(words := _lstrip(words))
            self._lengths[folded[0]].add(len(words))
            if (earlier := self._entries[folded].setdefault(words, entry)).target != entry.target:
                raise UserError(
                    f"{entry.place} gives {entry.source!r} a second target, after {earlier.target!r}; keep one of them"
                )

    def find(self, line: str) -> list[TermMatch]:
        """Return each match's character range and term, from left to right. If two overlap, the longer wins."""
        words = _split_words(line)
        matches = [
            (start, length, entry)
            for start, word in enumerate(words)
            for length in self._lengths.get(word.lstrip().casefold(), ())
            if start + length <= len(words)
            and _casefold(words[start + length : start + length + 2]) != ("'", "t")  # "won" does not match "won't"
            and (entry := self._entry(_lstrip(words[start : start + length])))
        ]
        if not matches:
            return []
        self.has_matched = True
        runs = [run.span() for run in WORD_OR_MARK.finditer(INVISIBLE.sub("", line))]
        hidden = () if line.isprintable() and line.isascii() else {one.start() for one in INVISIBLE.finditer(line)}
        offsets = [offset for offset in range(len(line)) if offset not in hidden] if hidden else range(len(line))
        is_taken, terms = [False] * len(words), []
        for start, length, entry in sorted(matches, key=lambda match: (-match[1], -len(match[2].source))):
            if not any(is_taken[start : start + length]):
                is_taken[start : start + length] = [True] * length
                first, last = offsets[runs[start][0]], offsets[runs[start + length - 1][1] - 1]
                terms.append(((first, last + 1), self._terms[entry.source]))
        return sorted(terms)

    def _entry(self, words: _Words) -> GlossaryEntry | None:
        """Prefer an entry in the same case. One in capitals must match exactly, so that "US" does not match "us"."""
        if not (entries := self._entries.get(_casefold(words))):
            return None
        return entries.get(words) or next((entry for entry in entries.values() if not entry.source.isupper()), None)


def restore_spellings(output: str, terms: Sequence[Term]) -> str:
    """Put back the accents that `_respellings` removed."""
    pairs = (pair for term in terms for pair in term.respellings)
    for written, word in sorted(pairs, key=lambda pair: -len(pair[0])):
        output = word.join(as_whole_words(written).split(output))
    return output


def _tokenize_targets(entries: Sequence[GlossaryEntry], tokenizer: Tokenizer) -> dict[str, Term]:
    texts = list(dict.fromkeys(entry.target for entry in entries))
    respellings = _respellings(texts, tokenizer)
    respelled = [" ".join(respellings.get(word, word) for word in text.split()) for text in texts]
    spaced, bare = (_encode_after(context, respelled, tokenizer) for context in ("a ", "("))
    unwritable = {text for text, ids in zip(texts, spaced, strict=True) if not ids}
    if rejected := [entry for entry in entries if entry.target in unwritable]:
        others = f", nor {len(rejected) - 1} later ones" if len(rejected) > 1 else ""
        raise UserError(
            f"{rejected[0].place}: this model's vocabulary cannot write the term {rejected[0].target!r}{others}; "
            "spell it with other characters, or remove it"
        )
    terms = {}
    for text, written, spaced_ids, bare_ids in zip(texts, respelled, spaced, bare, strict=True):
        pairs = tuple((respellings[word], word) for word in text.split() if word in respellings)
        needs_start, needs_end = is_inside_a_word(written[0]), is_inside_a_word(written[-1])
        terms[text] = Term(text, spaced_ids, bare_ids or spaced_ids, needs_start, needs_end, respellings=pairs)
    return terms


def _respellings(texts: list[str], tokenizer: Tokenizer) -> dict[str, str]:
    """Strip the accents from words that the vocabulary cannot write (T5 has no Ä), unless that gives another word."""
    words = list(dict.fromkeys(word for text in texts for word in text.split()))
    unwritable = {word for word, ids in zip(words, _encode_after("a ", words, tokenizer), strict=True) if not ids}
    taken, originals = " ".join(word for word in words if word not in unwritable), {}
    for word in sorted(unwritable):
        plain = "".join(one for one in unicodedata.normalize("NFKD", word) if not unicodedata.combining(one))
        if plain and plain not in originals and not (plain in taken and as_whole_words(plain).search(taken)):
            originals[plain] = word
    return {word: plain for plain, word in originals.items()}


def _encode_after(context: str, texts: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Return each text's ids when it follows `context`, or [] if the model cannot generate exactly that text."""
    vocabulary = tokenizer.vocabulary
    start, forbidden = tokenizer.encode([context.rstrip()])[0], {*vocabulary.suppressed_tokens, vocabulary.eos}
    tails = [ids[len(start) :] for ids in tokenizer.encode([context + text for text in texts])]
    opening = tokenizer.decode([start])[0] + context[1:]
    return [
        ids if decoded == opening + text and forbidden.isdisjoint(ids) else []
        for text, ids, decoded in zip(texts, tails, tokenizer.decode([start + ids for ids in tails]), strict=True)
    ]


@lru_cache(maxsize=1)  # a server may pass a different glossary with each call
def _word_boundaries(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Build the vocabulary masks by decoding each token after a word. Empty text and partial characters are neither."""
    vocabulary, names = tokenizer.vocabulary, tokenizer.id_to_token()
    ends_word, allows_word_start = np.zeros((2, vocabulary.size), dtype=bool)
    (start,) = tokenizer.encode(["a"])
    opening, *texts = tokenizer.decode([start, *([*start, token] for token in range(vocabulary.size))])
    for token, text in enumerate(texts):
        if added := text[len(opening) :] or " " * (names.get(token) in _SPACE_TOKENS):
            ends_word[token] = _is_boundary(added[0])
            allows_word_start[token] = _is_boundary(added[-1]) and added[-1] not in _FOLLOWED_BY_SPACE
    first_tokens = [*vocabulary.decoder_prompt(), *dict(vocabulary.languages).values()]
    ends_word[vocabulary.eos] = allows_word_start[first_tokens] = True
    return ends_word, allows_word_start


def _is_boundary(character: str) -> bool:
    return character != "\N{REPLACEMENT CHARACTER}" and not is_inside_a_word(character)


def _split_words(text: str) -> _Words:
    if not (text.isascii() and text.isprintable()):
        text = INVISIBLE.sub("", text).translate(_TO_ASCII)
    return tuple(" " * run[0].isspace() + normalize_term(run) for run in _SPACED_WORD_OR_MARK.findall(text))


def _lstrip(words: _Words) -> _Words:
    return words[0].lstrip(), *words[1:]


def _casefold(words: _Words) -> _Words:
    return tuple(map(str.casefold, words))
