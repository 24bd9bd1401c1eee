"""Source tags: text such as <bt> or <2de> that a corpus puts before each source."""

import unicodedata
from collections.abc import Iterable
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
        prefix, tokenizer = corpus.source_prefix(), in_language(tokenizer, corpus.languages.source)
        return cls(prefix, tokenizer.encode([prefix.rstrip()])[0] if prefix else [])

    def is_prefix_of(self, source: list[int]) -> bool:
        """False where a user's tokenizer has merged the end of the tag with the first word."""
        return source[: len(self.ids)] == self.ids

    def decode_untagged(self, sources: list[list[int]], tokenizer: Tokenizer) -> list[str]:
        """Remove the tag before decoding, because a tokenizer may not round-trip its text."""
        texts = tokenizer.decode([source[len(self.ids) :] for source in sources])
        return [text.lstrip() for text in texts] if self.prefix else texts


def with_tags(corpus: CorpusConfig, sources: Iterable[str]) -> list[str]:
    """Put the corpus's tags before each source. As in decoding, a source's own language tag replaces the corpus's."""
    prefix, tag = corpus.source_prefix(), corpus.languages.tag
    rest, is_t5 = prefix.removeprefix(tag), tag.endswith(": ")
    return [(rest if tag and language_tag(inline_tag(line, is_t5)) else prefix) + line for line in sources]


def check_tag(tag: object, key: str) -> None:
    if not isinstance(tag, str):
        raise UserError(f"{key}.tag must be text, such as '<2de>', not {tag!r}")
    for character in tag.strip():
        # No piece can contain SentencePiece's space symbol.
        if character == "▁" or unicodedata.category(character) in ("Cc", "Cs"):
            raise UserError(f"{key}.tag cannot hold the character {character!r}; remove it")
