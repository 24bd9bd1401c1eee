"""Tokenizers imported with pretrained models. Each is stored as one JSON object."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Sized
from dataclasses import replace
from itertools import filterfalse, product
from pathlib import Path
from typing import Any, ClassVar, Self

from sentencepiece import SentencePieceProcessor

from nmt.cgroups import usable_cores
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.errors import UserError

NEEDS_EXTRA = "which is not installed; run: pip install 'nmt[pretrained]'"
_MIN_LINES_FOR_THREADS = 65  # starting threads costs more than encoding a few lines
# Vocabulary's fields by their JSON names. Checkpoints hold a digest of the JSON, so neither names nor order may change.
_STORED_FIELDS = {name: name for name in ("size", "pad", "bos", "eos")} | {
    "banned": "suppressed_tokens",
    "banned_sequences": "suppressed_sequences",
    "lead": "forced_bos",
    "forces_lead": "search_forces_bos",
    "unknown": "unk",
}
_LANGUAGE_FIELDS = {name: name for name in ("languages", "ends_with_language")}  # stored only if there are languages


def threads_for(lines: Sized) -> int:
    """By default SentencePiece uses all of the machine's cores, regardless of the CPU quota."""
    return usable_cores() if len(lines) >= _MIN_LINES_FOR_THREADS else 1


class ImportedTokenizer(ABC):
    """`rules` is the JSON that defines a subclass's tokenization. `skipped_ids` decode to nothing."""

    kind: ClassVar[str]

    def __init__(self, vocabulary: Vocabulary, skipped_ids: Iterable[int], rules: dict[str, Any]) -> None:
        self.vocabulary, self.skipped_ids = vocabulary, frozenset(skipped_ids)
        self._json = json.dumps(rules)  # a tenth of the memory that the objects take

    def rules(self) -> dict[str, Any]:
        return dict(json.loads(self._json))

    @abstractmethod
    def _encode(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def _decode(self, sentences: list[list[int]]) -> list[str]:
        """No sentence is empty."""

    @abstractmethod
    def id_to_token(self) -> dict[int, str]: ...

    @abstractmethod
    def _missing_tokens(self, texts: list[str]) -> set[str]: ...

    @abstractmethod
    def _rules_with(self, ids: dict[str, int]) -> dict[str, Any]:
        """The rules, with these tokens added."""

    def missing_tokens(self, texts: Sequence[str]) -> set[str]:
        unk = self.vocabulary.unk
        return self._missing_tokens([text for text, ids in zip(texts, self.encode(texts), strict=True) if unk in ids])

    def with_tokens(self, tokens: Sequence[str]) -> "ImportedTokenizer":
        ids = {token: index for index, token in enumerate(tokens, self.vocabulary.size)}
        vocabulary = replace(self.vocabulary, size=self.vocabulary.size + len(ids))
        return _CLASSES[self.kind](vocabulary, self.skipped_ids - {*ids.values()}, self._rules_with(ids))

    def with_vocabulary(self, vocabulary: Vocabulary) -> Self:
        """A view with other special tokens, which shares the large tables."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), vocabulary=vocabulary)
        return view

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        sentences = self._encode([text.replace("\n", " ") for text in texts])
        return [[*self.vocabulary.forced_bos, *ids] for ids in sentences]

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        kept = [list(filterfalse(self.skipped_ids.__contains__, ids)) for ids in sentences]
        texts = iter(self._decode(list(filter(None, kept))))
        return [next(texts).replace("\n", " ").strip() if ids else "" for ids in kept]

    def to_bytes(self) -> bytes:
        names = _STORED_FIELDS | (_LANGUAGE_FIELDS if self.vocabulary.languages else {})
        vocabulary = {stored: getattr(self.vocabulary, name) for stored, name in names.items()}
        content = {"kind": self.kind, "vocabulary": vocabulary, "silent": sorted(self.skipped_ids)}
        return f'{json.dumps(content)[:-1]}, "rules": {self._json}}}'.encode()  # parsing large rules takes a second

    @staticmethod
    def load(path: Path) -> "ImportedTokenizer":
        try:
            content = json.loads(path.read_bytes())
            names = _STORED_FIELDS | _LANGUAGE_FIELDS
            fields = {names[key]: _to_tuples(value) for key, value in content["vocabulary"].items()}
            return _CLASSES[content["kind"]](Vocabulary(**fields), content["silent"], content["rules"])
        except OSError as error:
            raise UserError(f"cannot read the tokenizer {path}: {error.strerror}") from None
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"the tokenizer {path} is damaged: {type(error).__name__}: {error}") from None


class MappedSentencePieceTokenizer(ImportedTokenizer):
    """SentencePiece splits the text, and a separate map gives the ids, as with Marian's vocab.json.

    The rules are `segmenter` (the model, in base64), `ids` (by piece), `whole` (tokens that are never split), and
    `has_tags` (a line may start with >>language<<). An extended one also has `spells_out`: a piece that is not in `ids`
    falls back to its characters.
    """

    kind = "table"

    def __init__(self, vocabulary: Vocabulary, skipped_ids: Iterable[int], rules: dict[str, Any]) -> None:
        super().__init__(vocabulary, skipped_ids, rules)
        self._spells_out, self._ids = rules.get("spells_out"), rules["ids"]
        self._id_to_token = {token: piece for piece, token in (*self._ids.items(), *vocabulary.languages)}
        self._processor = SentencePieceProcessor()
        self._processor.load_from_serialized_proto(base64.b64decode(rules["segmenter"]))
        added = [re.escape(token) for token in sorted(rules["whole"], key=len, reverse=True)]
        self._added_tokens = re.compile(f"({'|'.join(added + ['^>>.*?<<'] * rules['has_tags']) or '(?!)'})")

    def _encode(self, texts: list[str]) -> list[list[int]]:
        lines = [self._added_tokens.split(text) for text in texts]  # text and added tokens alternate
        runs = [run for parts in lines for run in parts[::2]]
        encoded = iter(self._processor.encode(runs, out_type=str, num_threads=threads_for(texts)))
        if self._spells_out:
            encoded = ([part for piece in run for part in self._character_fallback(piece)] for run in encoded)
        to_id, unk = self._ids.get, self.vocabulary.unk
        return [
            [to_id(piece, unk) for i, part in enumerate(parts) for piece in ([part] if i % 2 else next(encoded))]
            for parts in lines
        ]

    def _character_fallback(self, piece: str) -> Iterable[str]:
        return [piece] if piece in self._ids or self._ids.keys().isdisjoint(piece) else piece

    def _missing_tokens(self, texts: list[str]) -> set[str]:
        runs = [run for text in texts for run in self._added_tokens.split(text)[::2]]
        missing = {piece for run in self._processor.encode(runs, out_type=str) for piece in run} - self._ids.keys()
        # If all of its characters are known, add the whole piece, or it would stay <unk>.
        needed = [{*piece} - self._ids.keys() or {piece} for piece in missing]
        tags = {tag for text in texts for tag in self._added_tokens.findall(text)}  # of a new target language
        return tags.union(*needed) - self._ids.keys()

    def _rules_with(self, ids: dict[str, int]) -> dict[str, Any]:
        return self.rules() | {"ids": self._ids | ids, "spells_out": True}

    def id_to_token(self) -> dict[int, str]:
        return self._id_to_token

    def _decode(self, sentences: list[list[int]]) -> list[str]:
        pieces = [[self._id_to_token[token] for token in ids] for ids in sentences]
        # SentencePiece leaves the other side's pieces as they are, including their space symbols.
        return [text.replace("▁", " ") for text in self._processor.decode(pieces, num_threads=threads_for(pieces))]


class HuggingFaceTokenizer(ImportedTokenizer):
    """Runs a tokenizer.json, which is its rules, with the tokenizers library."""

    kind = "pipeline"

    def __init__(self, vocabulary: Vocabulary, skipped_ids: Iterable[int], rules: dict[str, Any]) -> None:
        super().__init__(vocabulary, skipped_ids, rules)
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise UserError(f"this model's tokenizer needs the package tokenizers, {NEEDS_EXTRA}") from None
        try:
            self._tokenizer = Tokenizer.from_str(self._json)
        except Exception as error:  # it raises no narrower class
            raise ValueError(str(error)) from None

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if threads_for(texts) == 1:
            return [self._tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _decode(self, sentences: list[list[int]]) -> list[str]:
        if threads_for(sentences) == 1:
            return [self._tokenizer.decode(ids, skip_special_tokens=False) for ids in sentences]
        return list(self._tokenizer.decode_batch(sentences, skip_special_tokens=False))

    def id_to_token(self) -> dict[int, str]:
        # Special tokens are stored with a leading line break, so that users' text cannot match them.
        return {index: token.removeprefix("\n") or token for token, index in self._tokenizer.get_vocab().items()}

    def _missing_tokens(self, texts: list[str]) -> set[str]:
        normalizer, pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        text = "".join({char for line in texts for char in (normalizer.normalize_str(line) if normalizer else line)})
        words = [word for word, _ in pre_tokenizer.pre_tokenize_str(text)] if pre_tokenizer else [text]
        model = self._tokenizer.model  # BPE and WordPiece may mark a subword's position in its word
        affixes = [{"", getattr(model, key, "") or ""} for key in ("continuing_subword_prefix", "end_of_word_suffix")]
        tokens = {start + character + end for character in "".join(words) for start, end in product(*affixes)}
        return {token for token in tokens if self._tokenizer.token_to_id(token) is None}

    def _rules_with(self, ids: dict[str, int]) -> dict[str, Any]:
        rules, size = self.rules(), self.vocabulary.size
        model = rules["model"]
        # The library numbers added tokens from the end of the model's vocabulary, so that must have no gaps.
        names = {index: token for token, index in self._tokenizer.get_vocab().items()}
        tokens = [*(names.get(index, f"\n{index}") for index in range(size)), *ids]
        rules["added_tokens"] = [added for added in rules.get("added_tokens", []) if added["id"] < size]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {token: index for index, token in enumerate(tokens)}
        else:
            existing, lowest = model["vocab"][:size], min(score for _, score in model["vocab"])
            model["vocab"] = existing + [[token, lowest] for token in tokens[len(existing) :]]
        return rules

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.vocabulary, self.skipped_ids, self.rules())


_CLASSES = {cls.kind: cls for cls in (MappedSentencePieceTokenizer, HuggingFaceTokenizer)}


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
