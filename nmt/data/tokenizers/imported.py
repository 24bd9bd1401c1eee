"""The tokenizers that come with pretrained models. Each is stored as one JSON object."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Sized
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse, product
from pathlib import Path
from typing import Any, ClassVar

from sentencepiece import SentencePieceProcessor

from nmt.cgroups import usable_cores
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.errors import UserError

NEEDS_EXTRA = "which is not installed; run: pip install 'nmt[pretrained]'"
_FEWEST_LINES_FOR_THREADS = 65  # starting them costs more than a few lines do
# Vocabulary's fields by their JSON names. Checkpoints hold a digest of the JSON, so neither names nor order may change.
_STORED_FIELDS = {name: name for name in ("size", "pad", "bos", "eos")} | {
    "banned": "suppressed_tokens",
    "banned_sequences": "suppressed_sequences",
    "lead": "forced_bos",
    "forces_lead": "search_forces_bos",
    "unknown": "unk",
}


def threads_for(lines: Sized) -> int:
    """By itself, SentencePiece would take all the machine's cores, whatever the quota."""
    return usable_cores() if len(lines) >= _FEWEST_LINES_FOR_THREADS else 1


class ImportedTokenizer(ABC):
    """Each kind also takes `rules`, which say how text is cut. The `silent` ids decode to nothing."""

    kind: ClassVar[str]

    def __init__(self, vocabulary: Vocabulary, silent: Iterable[int]) -> None:
        self.vocabulary, self._silent = vocabulary, frozenset(silent)

    @abstractmethod
    def _encode(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def _decode(self, sentences: list[list[int]]) -> list[str]:
        """None of them is empty."""

    @abstractmethod
    def id_to_token(self) -> dict[int, str]: ...

    @abstractmethod
    def _rules(self) -> dict[str, Any]: ...

    @abstractmethod
    def _missing_tokens(self, texts: list[str]) -> set[str]: ...

    @abstractmethod
    def _rules_with(self, ids: dict[str, int]) -> dict[str, Any]:
        """Its rules, with these further pieces."""

    def missing_tokens(self, texts: Sequence[str]) -> set[str]:
        unknown = self.vocabulary.unk
        return self._missing_tokens(
            [text for text, ids in zip(texts, self.encode(texts), strict=True) if unknown in ids]
        )

    def extended(self, pieces: Sequence[str]) -> "ImportedTokenizer":
        ids = {piece: token for token, piece in enumerate(pieces, self.vocabulary.size)}
        vocabulary = replace(self.vocabulary, size=self.vocabulary.size + len(ids))
        return _KINDS[self.kind](vocabulary, self._silent - {*ids.values()}, self._rules_with(ids))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [
            [*self.vocabulary.forced_bos, *ids] for ids in self._encode([text.replace("\n", " ") for text in texts])
        ]

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        spoken = [list(filterfalse(self._silent.__contains__, ids)) for ids in sentences]
        texts = iter(self._decode(list(filter(None, spoken))))
        return [next(texts).replace("\n", " ").strip() if ids else "" for ids in spoken]

    def to_bytes(self) -> bytes:
        vocabulary = {stored: getattr(self.vocabulary, name) for stored, name in _STORED_FIELDS.items()}
        content = {"kind": self.kind, "vocabulary": vocabulary, "silent": sorted(self._silent)}
        return json.dumps(content | {"rules": self._rules()}).encode()

    @staticmethod
    def load(path: Path) -> "ImportedTokenizer":
        try:
            content = json.loads(path.read_bytes())
            vocabulary = Vocabulary(
                **{_STORED_FIELDS[key]: _frozen(value) for key, value in content["vocabulary"].items()}
            )
            return _KINDS[content["kind"]](vocabulary, content["silent"], content["rules"])
        except OSError as error:
            raise UserError(f"cannot read the tokenizer {path}: {error.strerror}") from None
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"the tokenizer {path} is damaged: {type(error).__name__}: {error}") from None


class MappedSentencePieceTokenizer(ImportedTokenizer):
    """SentencePiece cuts the text, and a table gives the ids.

    Its rules are the `segmenter` in base 64, the `ids` of the pieces, the tokens that are kept `whole`, and whether it
    `has_tags`: a >>language<< at the start of a line. With `spells_out`, which an extended one has, a piece that the
    table lacks is read character by character.
    """

    kind = "table"

    def __init__(self, vocabulary: Vocabulary, silent: Iterable[int], rules: dict[str, Any]) -> None:
        super().__init__(vocabulary, silent)
        self._given, self._ids = rules, rules["ids"]
        self._segmenter = SentencePieceProcessor()
        self._segmenter.load_from_serialized_proto(base64.b64decode(rules["segmenter"]))
        whole = [re.escape(token) for token in sorted(rules["whole"], key=len, reverse=True)]
        self._whole = re.compile(f"({'|'.join(whole + ['^>>.*?<<'] * rules['has_tags']) or '(?!)'})")

    def _encode(self, texts: list[str]) -> list[list[int]]:
        lines = [self._whole.split(text) for text in texts]  # text and whole tokens take turns
        runs = [run for parts in lines for run in parts[::2]]
        cut = iter(self._segmenter.encode(runs, out_type=str, num_threads=threads_for(texts)))
        if self._given.get("spells_out"):
            cut = ([part for piece in run for part in self._spelt_out(piece)] for run in cut)
        find, unknown = self._ids.get, self.vocabulary.unk
        return [
            [find(piece, unknown) for index, part in enumerate(parts) for piece in ([part] if index % 2 else next(cut))]
            for parts in lines
        ]

    def _spelt_out(self, piece: str) -> Iterable[str]:
        return [piece] if piece in self._ids or self._ids.keys().isdisjoint(piece) else piece

    def _missing_tokens(self, texts: list[str]) -> set[str]:
        runs = [run for text in texts for run in self._whole.split(text)[::2]]
        lacking = {piece for run in self._segmenter.encode(runs, out_type=str) for piece in run} - self._ids.keys()
        # A piece with no new character joins whole, or nothing would be added and it would stay unknown.
        needed = [{*piece} - self._ids.keys() or {piece} for piece in lacking]
        tags = {tag for text in texts for tag in self._whole.findall(text)}  # a new target language's
        return tags.union(*needed) - self._ids.keys()

    def _rules_with(self, ids: dict[str, int]) -> dict[str, Any]:
        return self._given | {"ids": self._ids | ids, "spells_out": True}

    @cached_property
    def _pieces(self) -> dict[int, str]:
        return {token: piece for piece, token in self._ids.items()}

    def id_to_token(self) -> dict[int, str]:
        return self._pieces

    def _decode(self, sentences: list[list[int]]) -> list[str]:
        pieces = [[self._pieces[token] for token in ids] for ids in sentences]
        # The other side's pieces pass through SentencePiece as they are, with their marks for spaces.
        return [text.replace("▁", " ") for text in self._segmenter.decode(pieces, num_threads=threads_for(pieces))]

    def _rules(self) -> dict[str, Any]:
        return self._given


class HuggingFaceTokenizer(ImportedTokenizer):
    """Its rules are a tokenizer.json, which the tokenizers library runs."""

    kind = "pipeline"

    def __init__(self, vocabulary: Vocabulary, silent: Iterable[int], rules: dict[str, Any]) -> None:
        super().__init__(vocabulary, silent)
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise UserError(f"this model's tokenizer needs the package tokenizers, {NEEDS_EXTRA}") from None
        self._json = json.dumps(rules)  # a tenth of the memory that the objects take
        try:
            self._pipeline = Tokenizer.from_str(self._json)
        except Exception as error:  # it raises no narrower class
            raise ValueError(str(error)) from None

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if threads_for(texts) == 1:
            return [self._pipeline.encode(text, add_special_tokens=False).ids for text in texts]
        return [one.ids for one in self._pipeline.encode_batch_fast(texts, add_special_tokens=False)]

    def _decode(self, sentences: list[list[int]]) -> list[str]:
        if threads_for(sentences) == 1:
            return [self._pipeline.decode(ids, skip_special_tokens=False) for ids in sentences]
        return list(self._pipeline.decode_batch(sentences, skip_special_tokens=False))

    def id_to_token(self) -> dict[int, str]:
        # A line break before a special token's name keeps users' text from matching it.
        return {token: piece.removeprefix("\n") or piece for piece, token in self._pipeline.get_vocab().items()}

    def _rules(self) -> dict[str, Any]:
        return dict(json.loads(self._json))

    def _missing_tokens(self, texts: list[str]) -> set[str]:
        normaliser, splitter = self._pipeline.normalizer, self._pipeline.pre_tokenizer
        text = "".join(
            {character for one in texts for character in (normaliser.normalize_str(one) if normaliser else one)}
        )
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        model = self._pipeline.model  # BPE and WordPiece may mark where in a word a piece stands
        marks = [{"", getattr(model, key, "") or ""} for key in ("continuing_subword_prefix", "end_of_word_suffix")]
        pieces = {start + character + end for character in "".join(words) for start, end in product(*marks)}
        return {piece for piece in pieces if self._pipeline.token_to_id(piece) is None}

    def _rules_with(self, ids: dict[str, int]) -> dict[str, Any]:
        rules, size = self._rules(), self.vocabulary.size
        model = rules["model"]
        # The library numbers added tokens from the end of the model's pieces, so those must leave no gap.
        names = {token: piece for piece, token in self._pipeline.get_vocab().items()}
        pieces = [*(names.get(token, f"\n{token}") for token in range(size)), *ids]
        rules["added_tokens"] = [one for one in rules.get("added_tokens", []) if one["id"] < size]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {piece: token for token, piece in enumerate(pieces)}
        else:
            own, lowest = model["vocab"][:size], min(score for _, score in model["vocab"])
            model["vocab"] = own + [[piece, lowest] for piece in pieces[len(own) :]]
        return rules

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.vocabulary, self._silent, self._rules())


_KINDS: dict[str, type[MappedSentencePieceTokenizer | HuggingFaceTokenizer]] = {
    MappedSentencePieceTokenizer.kind: MappedSentencePieceTokenizer,
    HuggingFaceTokenizer.kind: HuggingFaceTokenizer,
}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
