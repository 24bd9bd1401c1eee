"""A tokenizer's special ids."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    """What a model and the search need to know of a tokenizer. In a pretrained model's, BOS may be pad or EOS too."""

    size: int
    pad: int
    bos: int  # the decoder's first input
    eos: int
    suppressed_tokens: tuple[int, ...] = ()  # never generated
    suppressed_sequences: tuple[tuple[int, ...], ...] = ()  # nor these, of two tokens or more
    forced_bos: tuple[int, ...] = ()  # the token that `encode` puts before any text, if there is one: BART's <s>
    search_forces_bos: bool = False  # the search starts with it, whatever the model would choose
    unk: int | None = None  # stands for any text that has no piece, and decodes to nothing
