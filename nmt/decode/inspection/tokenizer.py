"""A model's tokenizers, as `Translator.tokenizer` shows them."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

from nmt.data.tokenizers import tokenizer
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.errors import UserError


class Tokenizer:
    """Encodes as the source side and decodes as the target side. `source` and `target` do both for one side.

    Each method takes one sentence, or a list of them.
    """

    def __init__(self, source: tokenizer.Tokenizer, target: tokenizer.Tokenizer) -> None:
        self._source, self._target = source, target

    @cached_property
    def source(self) -> "Tokenizer":
        return Tokenizer(self._source, self._source)

    @cached_property
    def target(self) -> "Tokenizer":
        return Tokenizer(self._target, self._target)

    @property
    def vocabulary(self) -> Vocabulary:
        """That of the output, as logits processors see it."""
        return self._target.vocabulary

    def encode(self, text: str | Sequence[str], add_eos: bool = False, lang: str | None = None) -> Any:
        """Return the token ids. The encoder's input has EOS, and `Hypothesis.tokens` does not.

        `lang` chooses the language token, for a model that has those.
        """
        texts = [text] if isinstance(text, str) else text
        if not (isinstance(texts, Sequence) and all(isinstance(one, str) for one in texts)):
            raise UserError("encode takes a string, or a list of strings")
        encoded = tokenizer.in_language(self._source, lang).encode(texts)
        encoded = list(map(self._source.vocabulary.with_eos, encoded)) if add_eos else encoded
        return encoded[0] if isinstance(text, str) else encoded

    def tokenize(self, text: str | Sequence[str]) -> Any:
        """Return the pieces of `encode`."""
        return self.source.pieces(self.encode(text))

    def decode(self, ids: Any) -> Any:
        """Return the text, without padding, BOS and EOS."""
        (rows, is_batch), vocabulary = self._rows(ids), self.vocabulary
        special = (vocabulary.pad, vocabulary.bos, vocabulary.eos)
        texts = self._target.decode([[token for token in row if token not in special] for row in rows])
        return texts if is_batch else texts[0]

    def pieces(self, ids: Any) -> Any:
        """Return each token as the vocabulary spells it."""
        rows, is_batch = self._rows(ids)
        pieces = [[self._names.get(token, "") for token in row] for row in rows]
        return pieces if is_batch else pieces[0]

    @cached_property
    def _names(self) -> dict[int, str]:
        vocabulary = self.vocabulary
        return {vocabulary.bos: "<s>", vocabulary.pad: "<pad>", vocabulary.eos: "</s>"} | self._target.id_to_token()

    def _rows(self, ids: Any) -> tuple[list[list[int]], bool]:
        def as_list(value: Any) -> Any:
            return value.tolist() if hasattr(value, "tolist") else value

        def are_ids(row: Any) -> bool:
            return isinstance(row, list | tuple) and all(isinstance(i, Integral) and 0 <= int(i) < size for i in row)

        size, items = self.vocabulary.size, as_list(ids)
        items = [as_list(item) for item in items] if isinstance(items, list | tuple) else [items]
        if are_ids(items):
            return [items], False
        if not all(map(are_ids, items)):
            raise UserError(f"give a list of token ids below {size}, or a list of such lists")
        return items, True
