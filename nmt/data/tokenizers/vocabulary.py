"""A tokenizer's size and special token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

TOKEN_BITS = 24

_Ids = TypeVar("_Ids", bound=Any)


@dataclass(frozen=True)
class Vocabulary:
    """What a model and the search need to know about a tokenizer. In a pretrained model, BOS may equal pad or EOS."""

    size: int
    pad: int
    bos: int  # the decoder's first input
    eos: int
    suppressed_tokens: tuple[int, ...] = ()  # never generated
    suppressed_sequences: tuple[tuple[int, ...], ...] = ()  # never generated either; each has two tokens or more
    forced_bos: tuple[int, ...] = ()  # empty, or the token that `encode` puts before any text, like BART's <s>
    search_forces_bos: bool = False  # the output must start with it, as with forced_bos_token_id
    unk: int | None = None  # <unk>, which an imported tokenizer decodes to nothing
    # The number of labels of each source factor, with the neutral one. A source position is still one integer: its low
    # TOKEN_BITS are the token, and the rest has a digit for each label, in mixed radix. A plain id has neutral labels.
    factor_sizes: tuple[int, ...] = ()
    languages: tuple[tuple[str, int], ...] = ()  # the language tokens and their ids; any can be the forced BOS
    # As in mBART, the model reads that token after EOS, and its decoder starts with it.
    ends_with_language: bool = False

    @property
    def language_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.languages)

    def with_eos(self, ids: Sequence[int]) -> list[int]:
        """An encoded sentence as the model reads or predicts it."""
        return [*ids[1:], self.eos, *ids[:1]] if self.ends_with_language else [*ids, self.eos]

    def for_search(self) -> "Vocabulary":
        """A target's vocabulary as the search sees it, where a language token that starts the decoder is the BOS."""
        if not self.ends_with_language:
            return self
        return replace(self, bos=self.forced_bos[0], forced_bos=(), ends_with_language=False)

    def decoder_prompt(self, language: int | None = None) -> tuple[int, ...]:
        """BOS and any forced BOS. The last of them is the target's language token, if the model has those."""
        prompt = (self.bos, *self.forced_bos)
        return prompt if language is None else (*prompt[:-1], language)

    def in_language(self, name: str) -> "Vocabulary":
        bos, *forced_bos = self.decoder_prompt(dict(self.languages)[name])
        return replace(self, bos=bos, forced_bos=tuple(forced_bos))


def token_ids(source: _Ids) -> _Ids:
    """Remove the factors' labels from an id, or from an int64 array or tensor of them."""
    ids: _Ids = source & ((1 << TOKEN_BITS) - 1)
    return ids
