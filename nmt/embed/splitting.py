"""Lines of text to words, or to a model's pieces."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from nmt.data.tokenizer import Tokenizer
from nmt.text.words import split_words

LINE_END = "\n"  # stands among the words, none of which holds white space
_BATCH_CHARACTERS = 2**18


@dataclass(frozen=True)
class Splitter:
    split: str
    lowercase: bool
    tokenizer: Tokenizer | None

    def batches(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """The words of a few lines at a time, with LINE_END after each line."""
        batch, size = [], 0
        for line in lines:
            line = line.replace("\ufeff", "")  # no file could keep it at the start of a word
            batch.append(line.lower() if self.lowercase else line)
            if (size := size + len(line) + 1) >= _BATCH_CHARACTERS:
                yield self._words(batch)
                batch, size = [], 0
        if batch:
            yield self._words(batch)

    def _words(self, lines: list[str]) -> list[str]:
        cut: Iterable[Iterable[str]]
        if self.tokenizer:
            cut = (filter(None, map(self._pieces.get, ids)) for ids in self.tokenizer.encode(lines))
        elif self.split == "words":
            cut = (" ".join(split_words(line)).split() for line in lines)
        else:
            cut = map(str.split, lines)
        words: list[str] = []
        for line in cut:
            words += line
            words.append(LINE_END)
        return words

    @cached_property
    def _pieces(self) -> dict[int, str]:
        """A file of vectors has no way to write one that holds white space."""
        assert self.tokenizer
        return {token: piece for token, piece in self.tokenizer.pieces().items() if piece.split() == [piece]}
