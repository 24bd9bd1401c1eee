"""A tokenizer's special ids."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    """What a model and the search need to know of a tokenizer. In a pretrained model's, BOS may be pad or EOS too."""

    size: int
    pad: int
    bos: int  # the decoder's first input
    eos: int
    banned: tuple[int, ...] = ()  # never generated
    banned_sequences: tuple[tuple[int, ...], ...] = ()  # nor these, of two tokens or more
    lead: tuple[int, ...] = ()  # the token that `encode` puts before any text, if there is one: BART's <s>
    forces_lead: bool = False  # the search starts with it, whatever the model would choose
    unknown: int | None = None  # stands for any text that has no piece, and decodes to nothing
