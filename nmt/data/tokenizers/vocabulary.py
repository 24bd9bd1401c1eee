"""A tokenizer's size and special token ids."""

from dataclasses import dataclass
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


def token_ids(source: _Ids) -> _Ids:
    """Remove the factors' labels from an id, or from an int64 array or tensor of them."""
    ids: _Ids = source & ((1 << TOKEN_BITS) - 1)
    return ids
