"""A tokenizer's size and special token ids."""

from dataclasses import dataclass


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
