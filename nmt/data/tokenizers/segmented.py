"""The tokenizer of data.tokenizer=none, for text that is already split into words or subwords."""

import json
from collections.abc import Sequence
from pathlib import Path

from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.errors import UserError

SUFFIX = ".segmented.json"
SPECIAL_TOKENS = ("<pad>", "<unk>", "<s>", "</s>")
_PAD, _UNK, _BOS, _EOS = range(len(SPECIAL_TOKENS))


def split_tokens(text: str) -> list[str]:
    """Unlike str.split, this keeps a no-break space, which subword-nmt and SentencePiece may write as a token."""
    return [*filter(None, text.replace("\t", " ").replace("\n", " ").replace("\r", " ").split(" "))]


class SegmentedTokenizer:
    """A list of tokens, whose ids follow the special ones. In a text, only <unk> is special, and </s> is a word."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self._tokens = [*SPECIAL_TOKENS, *tokens]
        self._ids = {token: index for index, token in enumerate(tokens, len(SPECIAL_TOKENS))} | {"<unk>": _UNK}
        self.vocabulary = Vocabulary(len(self._tokens), _PAD, _BOS, _EOS, (_PAD, _BOS), unk=_UNK)

    @classmethod
    def load(cls, path: str | Path) -> "SegmentedTokenizer":
        try:
            tokens = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise UserError(f"cannot read the tokenizer {path}: {error.strerror}") from None
        except ValueError:
            tokens = None
        if not (isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)):
            raise UserError(f"the tokenizer {path} is damaged: it is not a JSON list of tokens")
        return cls(tokens)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        to_id = self._ids.get
        return [[to_id(token, _UNK) for token in split_tokens(text)] for text in texts]

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        """Subwords keep their markers, so that the text encodes to the same ids."""
        return [" ".join(self._tokens[token] for token in ids if token == _UNK or token > _EOS) for ids in sentences]

    def id_to_token(self) -> dict[int, str]:
        return dict(enumerate(self._tokens))

    def to_bytes(self) -> bytes:
        return json.dumps(self._tokens[len(SPECIAL_TOKENS) :], ensure_ascii=False, indent=0).encode()

    def missing_tokens(self, texts: Sequence[str]) -> set[str]:
        return {token for text in texts for token in split_tokens(text) if token not in self._ids}

    def with_tokens(self, tokens: Sequence[str]) -> "SegmentedTokenizer":
        return SegmentedTokenizer([*self._tokens[len(SPECIAL_TOKENS) :], *tokens])
