"""Source tags: text such as <bt> or <2de> that a corpus puts before each source."""

import unicodedata
from typing import NamedTuple

from nmt.data.config import CorpusConfig
from nmt.data.tokenizers.tokenizer import Tokenizer, in_language
from nmt.errors import UserError
from nmt.text.language_tags import language_tag
from nmt.text.tags import inline_tag


class SourceTag(NamedTuple):
    """A corpus's tag, as text and as token ids. Both are empty if it has none."""

    prefix: str
    ids: list[int]  # including any forced BOS

    @classmethod
    def from_corpus(cls, corpus: CorpusConfig, tokenizer: Tokenizer) -> "SourceTag":
        prefix = corpus.source_prefix()
        return cls(
            prefix, in_language(tokenizer, corpus.languages.source).encode([prefix.rstrip()])[0] if prefix else []
        )

    def is_prefix_of(self, source: list[int]) -> bool:
        """False where a user's tokenizer has merged the end of the tag with the first word."""
        return source[: len(self.ids)] == self.ids

    def decode_untagged(self, sources: list[list[int]], tokenizer: Tokenizer) -> list[str]:
        """Remove the tag before decoding, because a tokenizer may not round-trip its text."""
        texts = tokenizer.decode([source[len(self.ids) :] for source in sources])
        return [text.lstrip() for text in texts] if self.prefix else texts


def line_prefix(corpus: CorpusConfig, line: str) -> str:
    """What goes before one source. As in decoding, a language tag at its start takes the place of the corpus's."""
    prefix, tag = corpus.source_prefix(), corpus.languages.tag
    return prefix.removeprefix(tag) if tag and language_tag(inline_tag(line, tag.endswith(": "))) else prefix


def check_tag(tag: object, key: str) -> None:
    if not isinstance(tag, str):
        raise UserError(f"{key}.tag must be text, such as '<2de>', not {tag!r}")
    for character in tag.strip():
        # No piece can contain SentencePiece's space symbol.
        if character == "▁" or unicodedata.category(character) in ("Cc", "Cs"):
            raise UserError(f"{key}.tag cannot hold the character {character!r}; remove it")
