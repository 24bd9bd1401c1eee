"""The tokenizer interface, its SentencePiece implementation, and the pair of source and target tokenizers."""

import hashlib
import math
import struct
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from sentencepiece import SentencePieceProcessor

from nmt.data.tokenizers.factors import FACTORS_FILE, Factors, LabeledSource
from nmt.data.tokenizers.imported import ImportedTokenizer, threads_for
from nmt.data.tokenizers.segmented import SUFFIX, SegmentedTokenizer
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.errors import UserError
from nmt.io.files import write_bytes
from nmt.text.languages import find_language

# The file names of a shared, a source and a target tokenizer, by stored type.
TOKENIZER_FILES = {
    "sentencepiece": ("tokenizer.model", "source.model", "target.model"),
    "imported": ("tokenizer.imported.json", "source.imported.json", "target.imported.json"),
    "segmented": (f"tokenizer{SUFFIX}", f"source{SUFFIX}", f"target{SUFFIX}"),
}
VOCABULARY_FILES = (*(name for names in TOKENIZER_FILES.values() for name in names), FACTORS_FILE)

# SentencePiece cannot add pieces, so we append protobuf fields (see sentencepiece_model.proto), which parsing merges.
_PIECE, _TRAINER_SPEC = 1, 2  # fields of the model
_SPECIAL_NAMES = {"bos": 46, "eos": 47, "pad": 48}  # fields of the trainer's spec
_NORMAL, _CONTROL = 1, 3  # types of a piece


class Tokenizer(Hashable, Protocol):
    """One side's tokenizer. Its ids exclude BOS and EOS, but include the vocabulary's `forced_bos`."""

    vocabulary: Vocabulary

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]: ...

    def id_to_token(self) -> dict[int, str]: ...

    def to_bytes(self) -> bytes: ...

    def missing_tokens(self, texts: Sequence[str]) -> set[str]:
        """The tokens to add so that these texts encode without <unk>."""

    def with_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """A copy with these tokens after the last id. Text that has none of them encodes as before."""


class SentencePieceTokenizer:
    """Any SentencePiece model. If it lacks pad, BOS or EOS, they get ids after its last piece."""

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = processor = SentencePieceProcessor()
        processor.load_from_serialized_proto(model)
        self._piece_count = size = processor.get_piece_size()
        special = []
        for model_id in (processor.pad_id(), processor.bos_id(), processor.eos_id()):
            special.append(model_id if model_id >= 0 else size)
            size += model_id < 0
        pad, bos, eos = special
        self._line_feed, *self._space_symbol = (processor.piece_to_id(f"<0x{byte:02X}>") for byte in "\n▁".encode())
        has_bytes = processor.is_byte(self._line_feed)
        self._keeps_space_symbol = has_bytes and self._line_feed in processor.encode("a\na")
        self.vocabulary = Vocabulary(size, pad, bos, eos, (pad, bos, processor.unk_id()) if has_bytes else (pad, bos))

    @classmethod
    def load(cls, path: str | Path) -> "SentencePieceTokenizer":
        try:
            return cls(Path(path).read_bytes())
        except OSError as error:
            raise UserError(f"cannot read the tokenizer {path}: {error.strerror}") from None
        except (RuntimeError, ValueError):
            raise UserError(f"{path} is not a SentencePiece model; give the .model file that spm_train wrote") from None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [text.replace("\n", " ") for text in texts]
        sentences = self._processor.encode(texts, num_threads=threads_for(texts))
        if self._keeps_space_symbol:
            for index, text in enumerate(texts):
                if "▁" in text:
                    sentences[index] = self._encode_space_symbols(text)
        return sentences

    def _encode_space_symbols(self, text: str) -> list[int]:
        """SentencePiece reads a literal ▁ as a space. Encode it as LF, which no line has, then swap in its bytes."""
        ids = self._processor.encode(text.replace("▁", "\n"))
        return [part for token in ids for part in (self._space_symbol if token == self._line_feed else [token])]

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        if self.vocabulary.size > self._piece_count:
            sentences = [[token for token in ids if token < self._piece_count] for ids in sentences]
        non_empty = [list(ids) for ids in sentences if len(ids)]  # the first entry tells it that this is a batch
        texts = iter(self._processor.decode(non_empty, num_threads=threads_for(non_empty)))
        return [next(texts).replace("\n", " ") if len(ids) else "" for ids in sentences]

    def id_to_token(self) -> dict[int, str]:
        return {token: self._processor.id_to_piece(token) for token in range(self._piece_count)}

    def to_bytes(self) -> bytes:
        return self._model

    def missing_tokens(self, texts: Sequence[str]) -> set[str]:
        processor, unk = self._processor, self._processor.unk_id()
        if processor.is_byte(self._line_feed):
            return set()
        with_unk = [text for text, ids in zip(texts, self.encode(texts), strict=True) if unk in ids]
        characters = {character for text in with_unk for character in processor.normalize(text)}
        return {character for character in characters if processor.piece_to_id(character) == unk}

    def with_tokens(self, tokens: Sequence[str]) -> "SentencePieceTokenizer":
        # Special ids after the last piece become pieces, so that they keep their ids.
        added = [_special_piece(role) for role in ("pad", "bos", "eos") if getattr(self._processor, f"{role}_id")() < 0]
        lowest = min(map(self._processor.get_score, range(self._piece_count)))
        is_bpe = self.algorithm() == "bpe"  # whose scores rank the merges
        for rank, token in enumerate(tokens, 1):
            added.append(_piece(token, lowest - rank if is_bpe and len(token) > 1 else lowest, _NORMAL))
        return SentencePieceTokenizer(self._model + b"".join(added))

    def has_piece(self, text: str) -> bool:
        return bool(self._processor.piece_to_id(text) != self._processor.unk_id())

    def characters(self) -> set[str]:
        """The characters that are pieces."""
        return {piece for piece in self.id_to_token().values() if len(piece) == 1}

    def normalize(self, texts: Sequence[str]) -> list[str]:
        """The texts as the model reads them, but with ordinary spaces."""
        return [self._processor.normalize(text).replace("▁", " ").strip() for text in texts]

    def algorithm(self) -> str | None:
        """Return unigram or bpe, or None for a word or character model. SentencePiece has no getter, so this probes."""
        with suppress(RuntimeError):
            if self._processor.nbest_encode("a", nbest_size=2):
                return "unigram"
        with suppress(RuntimeError):
            if self._processor.encode("a", enable_sampling=True, alpha=0.1, nbest_size=-1):
                return "bpe"
        return None

    def normal_pieces(self) -> dict[int, tuple[str, float]]:
        """The text and score of each learned piece, by id."""
        processor = self._processor
        checks = (processor.is_byte, processor.is_control, processor.is_unknown, processor.is_unused)
        return {
            token: (processor.id_to_piece(token), score)
            for token in range(self._piece_count)
            # Only a score of +0 marks a user-defined symbol. BPE's first merge has -0.
            if ((score := processor.get_score(token)) or math.copysign(1, score) < 0)
            and not any(check(token) for check in checks)
        }


def in_language(tokenizer: Tokenizer, code: str | None) -> Tokenizer:
    """The tokenizer for text in this language. Only one with language tokens differs."""
    if not (code and isinstance(tokenizer, ImportedTokenizer) and (vocabulary := tokenizer.vocabulary).languages):
        return tokenizer
    name = find_language("language", code, vocabulary.language_names)
    return tokenizer.with_vocabulary(vocabulary.in_language(name))


@dataclass(frozen=True)
class Tokenizers:
    """The source and target tokenizers, which may be the same object."""

    source: Tokenizer
    target: Tokenizer
    share_ids: bool = False  # two tokenizers with one vocabulary, as in Marian
    factors: Factors = field(default_factory=Factors)

    @property
    def source_vocabulary(self) -> Vocabulary:
        """That of the model's input, which includes the factors."""
        vocabulary = self.source.vocabulary
        return replace(vocabulary, factor_sizes=self.factors.sizes) if self.factors else vocabulary

    def in_languages(self, source_lang: str | None, target_lang: str | None) -> "Tokenizers":
        if not self.target.vocabulary.languages:
            return self
        source, target = in_language(self.source, source_lang), in_language(self.target, target_lang)
        return replace(self, source=source, target=target, share_ids=self.joint)

    def for_search(self) -> "Tokenizers":
        if not (isinstance(target := self.target, ImportedTokenizer) and target.vocabulary.ends_with_language):
            return self
        return replace(self, target=target.with_vocabulary(target.vocabulary.for_search()), share_ids=self.joint)

    def with_labels(self, sentences: Sequence[Sequence[int]], sources: Sequence[LabeledSource]) -> list[list[int]]:
        """Add the factors' labels to the token ids of `sources`."""
        return self.factors.attach(sentences, sources, self.source.encode)

    @property
    def joint(self) -> bool:
        """Whether an id means the same on both sides."""
        return self.source is self.target or self.share_ids

    @property
    def are_imported(self) -> bool:
        return isinstance(self.source, ImportedTokenizer)

    @property
    def are_segmented(self) -> bool:
        """Whether they take text that is already split into tokens."""
        return isinstance(self.source, SegmentedTokenizer)

    def digest(self) -> str:
        content = self.source.to_bytes() + self.target.to_bytes() + self.factors.to_bytes()
        return hashlib.sha256(content).hexdigest()[:16]

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the files, and return the description that `load` takes."""
        kind = "imported" if self.are_imported else "segmented" if self.are_segmented else "sentencepiece"
        both, source, target = TOKENIZER_FILES[kind]
        if self.source is self.target:
            source = target = both
        for name, tokenizer in {source: self.source, target: self.target}.items():
            write_bytes(folder / name, tokenizer.to_bytes())
        description: dict[str, Any] = {"type": kind, "source": source, "target": target}
        if self.factors:
            write_bytes(folder / FACTORS_FILE, self.factors.to_bytes())
            description["factors"] = FACTORS_FILE
        return description | ({"share_ids": True} if self.share_ids else {})

    @classmethod
    def load(cls, folder: Path, description: dict[str, Any]) -> "Tokenizers":
        source_path, target_path = folder / description["source"], folder / description["target"]
        factors = Factors.load(folder / description["factors"]) if "factors" in description else Factors()
        if description.get("type") != "imported":
            return replace(cls.from_files(source_path, target_path), factors=factors)
        source = ImportedTokenizer.load(source_path)
        target = source if target_path == source_path else ImportedTokenizer.load(target_path)
        return cls(source, target, description.get("share_ids") is True, factors)

    @classmethod
    def from_files(cls, source_path: str | Path, target_path: str | Path) -> "Tokenizers":
        is_segmented = str(source_path).endswith(SUFFIX)
        if is_segmented != str(target_path).endswith(SUFFIX):
            raise UserError(f"{source_path} and {target_path} are different kinds of tokenizer; give two of one kind")
        load = SegmentedTokenizer.load if is_segmented else SentencePieceTokenizer.load
        source = load(source_path)
        if target_path == source_path:
            return cls(source, source)
        target = load(target_path)
        return cls(source, source if source.to_bytes() == target.to_bytes() else target)


def append_pieces(model: bytes, characters: Sequence[str]) -> bytes:
    """A SentencePiece model with these characters after its last piece."""
    processor = SentencePieceProcessor(model_proto=model)
    lowest = min(map(processor.get_score, range(len(processor))))
    return model + b"".join(_piece(character, lowest, _NORMAL) for character in characters)


def _special_piece(role: str) -> bytes:
    name = f"<nmt:{role}>"  # a normal piece may have the usual name
    return _piece(name, 0, _CONTROL) + _field(_TRAINER_SPEC, _field(_SPECIAL_NAMES[role], name.encode()))


def _piece(text: str, score: float, piece_type: int) -> bytes:
    return _field(_PIECE, _field(1, text.encode()) + struct.pack("<BfBB", 2 << 3 | 5, score, 3 << 3, piece_type))


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
