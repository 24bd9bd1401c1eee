"""The tag that a corpus puts before each source: as text, and among token ids."""

import unicodedata
from typing import NamedTuple

from nmt.data.config import CorpusConfig
from nmt.data.tokenizers.tokenizer import Tokenizer
from nmt.errors import UserError


class SourceTag(NamedTuple):
    """Both are empty where a corpus has none."""

    prefix: str
    ids: list[int]  # with the tokenizer's lead

    @classmethod
    def from_corpus(cls, corpus: CorpusConfig, tokenizer: Tokenizer) -> "SourceTag":
        prefix = corpus.source_prefix()
        return cls(prefix, tokenizer.encode([prefix.rstrip()])[0] if prefix else [])

    def starts(self, source: list[int]) -> bool:
        """False where a user's tokenizer has joined the tag's end to the first word, so that the two cannot part."""
        return source[: len(self.ids)] == self.ids

    def decode_untagged(self, sources: list[list[int]], tokenizer: Tokenizer) -> list[str]:
        """The tag is cut off as ids, because a tokenizer may not give its text back."""
        texts = tokenizer.decode([source[len(self.ids) :] for source in sources])
        return [text.lstrip() for text in texts] if self.prefix else texts


def check_tag(tag: object, key: str) -> None:
    if not isinstance(tag, str):
        raise UserError(f"{key}.tag must be text, such as '<2de>', not {tag!r}")
    for character in tag.strip():
        # No piece can hold SentencePiece's mark for a space.
        if character == "▁" or unicodedata.category(character) in ("Cc", "Cs"):
            raise UserError(f"{key}.tag cannot hold the character {character!r}; take it out")
