"""A glossary's targets, and the edges of words, in a model's tokens.

What a model would write for a source term if no glossary stopped it.
"""

import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.errors import UserError
from nmt.io.glossary import GlossaryEntry
from nmt.text.words import as_whole_words, is_inside_a_word

Probe = tuple[tuple[int, ...], ...]  # a short source, in the ids of each source tokenizer
_SPACE_MARKS = ("▁", "Ġ")  # SentencePiece's, and byte-level BPE's
_FOLLOWED_BY_A_SPACE = ".,;:!?)"


class Term(NamedTuple):
    text: str
    spaced: list[int]  # its tokens after a space
    bare: list[int]  # and after a mark, such as a bracket or an apostrophe
    needs_a_start: bool  # it begins with a letter, so a letter may not come just before
    needs_an_end: bool
    probe: Probe = ()  # the source term alone
    times: int = 1  # that the source has it
    respellings: tuple[tuple[str, str], ...] = ()  # what the tokens write, and the word that is meant


def spell(entries: Sequence[GlossaryEntry], tokenizer: Tokenizer) -> dict[str, Term]:
    """By their targets."""
    texts = list(dict.fromkeys(entry.target for entry in entries))
    respellings = _respellings(texts, tokenizer)
    written = [" ".join(respellings.get(word, word) for word in text.split()) for text in texts]
    spaced, bare = (_tokens_after(anchor, written, tokenizer) for anchor in ("a ", "("))
    lost = {text for text, ids in zip(texts, spaced, strict=True) if not ids}
    if refused := [entry for entry in entries if entry.target in lost]:
        others = f", nor {len(refused) - 1} later ones" if len(refused) > 1 else ""
        raise UserError(
            f"{refused[0].place}: this model's vocabulary cannot write the term {refused[0].target!r}{others}; "
            "spell it in other characters, or take it out"
        )
    terms = {}
    for text, shown, one, other in zip(texts, written, spaced, bare, strict=True):
        own = tuple((respellings[word], word) for word in text.split() if word in respellings)
        terms[text] = Term(
            text, one, other or one, is_inside_a_word(shown[0]), is_inside_a_word(shown[-1]), respellings=own
        )
    return terms


def restore_spellings(output: str, terms: Sequence[Term]) -> str:
    pairs = (pair for term in terms for pair in term.respellings)
    for written, word in sorted(pairs, key=lambda pair: -len(pair[0])):
        output = word.join(as_whole_words(written).split(output))
    return output


def _respellings(texts: list[str], tokenizer: Tokenizer) -> dict[str, str]:
    """A word that the model cannot write goes without its accents, as T5 has no Ä. But it must not become another."""
    words = list(dict.fromkeys(word for text in texts for word in text.split()))
    lost = {word for word, ids in zip(words, _tokens_after("a ", words, tokenizer), strict=True) if not ids}
    taken, respellings = " ".join(word for word in words if word not in lost), {}
    for word in sorted(lost):
        plain = "".join(one for one in unicodedata.normalize("NFKD", word) if not unicodedata.combining(one))
        if plain and plain not in respellings and not (plain in taken and as_whole_words(plain).search(taken)):
            respellings[plain] = word
    return {word: plain for plain, word in respellings.items()}


def _tokens_after(anchor: str, texts: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each text's own tokens where it follows the anchor, or none if they do not give it back."""
    start, banned = (
        tokenizer.encode([anchor.rstrip()])[0],
        {*tokenizer.vocabulary.suppressed_tokens, tokenizer.vocabulary.eos},
    )
    tails = [ids[len(start) :] for ids in tokenizer.encode([anchor + text for text in texts])]
    opening = tokenizer.decode([start])[0] + anchor[1:]
    return [
        ids if written == opening + text and banned.isdisjoint(ids) else []
        for text, ids, written in zip(texts, tails, tokenizer.decode([start + ids for ids in tails]), strict=True)
    ]


@lru_cache(maxsize=1)  # a server may give another glossary with each call
def word_edges(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """By what each token writes after a word. One that writes nothing, or part of a character, is no edge."""
    vocabulary, pieces = tokenizer.vocabulary, tokenizer.id_to_token()
    ends_a_word, allows_a_start = np.zeros((2, vocabulary.size), dtype=bool)
    (start,) = tokenizer.encode(["a"])
    opening, *texts = tokenizer.decode([start, *([*start, token] for token in range(vocabulary.size))])
    for token, text in enumerate(texts):
        if own := text[len(opening) :] or " " * (pieces.get(token) in _SPACE_MARKS):
            ends_a_word[token] = _is_an_edge(own[0])
            allows_a_start[token] = _is_an_edge(own[-1]) and own[-1] not in _FOLLOWED_BY_A_SPACE
    ends_a_word[vocabulary.eos] = allows_a_start[[vocabulary.bos, *vocabulary.forced_bos]] = True
    return ends_a_word, allows_a_start


def _is_an_edge(character: str) -> bool:
    return character != "\N{REPLACEMENT CHARACTER}" and not is_inside_a_word(character)


MOST_RIVALS, NO_TOKEN = 4, -1
_LEAST_CHANCE, _LEAST_SHARE_OF_THE_BEST, _TIMES_THE_USUAL = 0.005, 0.1, 3.0
_PROBES_AT_A_TIME, _MOST_REMEMBERED = 128, 100_000


class Rivalry(NamedTuple):
    tokens: list[int]  # MOST_RIVALS of them, padded with NO_TOKEN
    shares: list[float]  # how sure it is that each is the model's own translation


class Rivals:
    """The model is given the term alone. Its likely first tokens are rivals, but for those it starts anything with."""

    def __init__(self) -> None:
        self._known: dict[Probe, Rivalry] = {}
        self._neutral: tuple[tuple[Probe, ...], Tensor] | None = None

    def __call__(
        self, probes: Sequence[Probe], neutral: tuple[Probe, ...], first_log_probs: Callable[[Sequence[Probe]], Tensor]
    ) -> dict[Probe, Rivalry]:
        if not self._neutral or self._neutral[0] != neutral or len(self._known) > _MOST_REMEMBERED:
            self._known, self._neutral = {}, (neutral, first_log_probs(neutral).topk(2, dim=0).values[1].exp())
        known, usual = self._known, self._neutral[1]
        new = [probe for probe in dict.fromkeys(probes) if probe not in known]
        for start in range(0, len(new), _PROBES_AT_A_TIME):
            part = new[start : start + _PROBES_AT_A_TIME]
            surplus = (first_log_probs(part).exp() - _TIMES_THE_USUAL * usual).clamp(min=0)
            best, tokens = surplus.topk(MOST_RIVALS)
            is_rival = best >= (_LEAST_SHARE_OF_THE_BEST * best[:, :1]).clamp(min=_LEAST_CHANCE)
            tokens, shares = tokens.where(is_rival, NO_TOKEN), (best / surplus.sum(1, keepdim=True)).where(is_rival, 0)
            known.update(zip(part, map(Rivalry, tokens.tolist(), shares.tolist()), strict=True))
        return known
