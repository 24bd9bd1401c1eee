"""Text to token ids and back.

Adding pieces to a SentencePiece model, which its library cannot do.

A model is a protocol buffer, and fields that are written after one are merged into it. The numbers are those of
sentencepiece_model.proto.
"""

import hashlib
import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from sentencepiece import SentencePieceProcessor

from nmt.data.tokenizers.imported import ImportedTokenizer, threads_for
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.errors import UserError
from nmt.io.files import write_bytes

# The names of a tokenizer for both sides, of the source's and of the target's, by the type that is stored with them.
TOKENIZER_FILES = {
    "sentencepiece": ("tokenizer.model", "source.model", "target.model"),
    "imported": ("tokenizer.imported.json", "source.imported.json", "target.imported.json"),
}


class Tokenizer(Protocol):
    """One side's tokenizer. The ids that it takes and gives hold no BOS or EOS, but do hold the lead."""

    vocabulary: Vocabulary

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]: ...

    def id_to_token(self) -> dict[int, str]: ...

    def to_bytes(self) -> bytes: ...

    def missing_tokens(self, texts: Sequence[str]) -> set[str]:
        """The characters that it needs as pieces, to read these texts without <unk>."""

    def extended(self, pieces: Sequence[str]) -> "Tokenizer":
        """A copy with these pieces after its last id. It cuts all text that it could read as before."""


class SentencePieceTokenizer:
    """Any SentencePiece model. Pad, BOS and EOS get ids after its last piece where it has none of its own."""

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._pieces = pieces = SentencePieceProcessor()
        pieces.load_from_serialized_proto(model)
        self._piece_count = size = pieces.get_piece_size()
        special = []
        for own_id in (pieces.pad_id(), pieces.bos_id(), pieces.eos_id()):
            special.append(own_id if own_id >= 0 else size)
            size += own_id < 0
        pad, bos, eos = special
        self._line_feed, *self._space_mark = (pieces.piece_to_id(f"<0x{byte:02X}>") for byte in "\n▁".encode())
        has_bytes = pieces.is_byte(self._line_feed)
        self._keeps_space_mark = has_bytes and self._line_feed in pieces.encode("a\na")
        self.vocabulary = Vocabulary(size, pad, bos, eos, (pad, bos, pieces.unk_id()) if has_bytes else (pad, bos))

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
        sentences = self._pieces.encode(texts, num_threads=threads_for(texts))
        if self._keeps_space_mark:
            for index, text in enumerate(texts):
                if "▁" in text:
                    sentences[index] = self._encode_space_marks(text)
        return sentences

    def _encode_space_marks(self, text: str) -> list[int]:
        """SentencePiece reads a real ▁ as a space. LF, which no line holds, stands in for it until it is in bytes."""
        ids = self._pieces.encode(text.replace("▁", "\n"))
        return [part for token in ids for part in (self._space_mark if token == self._line_feed else [token])]

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        if self.vocabulary.size > self._piece_count:
            sentences = [[token for token in ids if token < self._piece_count] for ids in sentences]
        spoken = [list(ids) for ids in sentences if len(ids)]  # SentencePiece tells a batch by its first entry
        texts = iter(self._pieces.decode(spoken, num_threads=threads_for(spoken)))
        return [next(texts).replace("\n", " ") if len(ids) else "" for ids in sentences]

    def id_to_token(self) -> dict[int, str]:
        return {token: self._pieces.id_to_piece(token) for token in range(self._piece_count)}

    def to_bytes(self) -> bytes:
        return self._model

    def missing_tokens(self, texts: Sequence[str]) -> set[str]:
        pieces, unknown = self._pieces, self._pieces.unk_id()
        if pieces.is_byte(self._line_feed):
            return set()
        unread = [text for text, ids in zip(texts, self.encode(texts), strict=True) if unknown in ids]
        characters = {character for text in unread for character in pieces.normalize(text)}
        return {character for character in characters if pieces.piece_to_id(character) == unknown}

    def extended(self, pieces: Sequence[str]) -> "SentencePieceTokenizer":
        # Special ids that follow the last piece become pieces, so that they keep their places.
        added = [special_piece(role) for role in ("pad", "bos", "eos") if getattr(self._pieces, f"{role}_id")() < 0]
        lowest = min(map(self._pieces.get_score, range(self._piece_count)))
        return SentencePieceTokenizer(b"".join([self._model, *added, *(normal_piece(one, lowest) for one in pieces)]))

    def algorithm(self) -> str | None:
        """unigram or bpe; None for a model of words or characters. SentencePiece tells only by what it can do."""
        with suppress(RuntimeError):
            if self._pieces.nbest_encode("a", nbest_size=2):
                return "unigram"
        with suppress(RuntimeError):
            if self._pieces.encode("a", enable_sampling=True, alpha=0.1, nbest_size=-1):
                return "bpe"
        return None

    def ordinary_pieces(self) -> dict[int, tuple[str, float]]:
        """The text and score of each piece that was learnt, by its id."""
        pieces = self._pieces
        kinds = (pieces.is_byte, pieces.is_control, pieces.is_unknown, pieces.is_unused)
        return {
            token: (pieces.id_to_piece(token), score)
            for token in range(self._piece_count)
            # Only its score of +0 marks a user-defined symbol. BPE's first merge has -0.
            if ((score := pieces.get_score(token)) or math.copysign(1, score) < 0)
            and not any(is_kind(token) for is_kind in kinds)
        }


@dataclass(frozen=True)
class Tokenizers:
    """Both sides' tokenizers, which may be one object."""

    source: Tokenizer
    target: Tokenizer
    share_ids: bool = False  # though they are two, and cut text in their own ways, as Marian's do

    @property
    def joint(self) -> bool:
        """Whether an id means the same on both sides."""
        return self.source is self.target or self.share_ids

    @property
    def are_imported(self) -> bool:
        return isinstance(self.source, ImportedTokenizer)

    def digest(self) -> str:
        return hashlib.sha256(self.source.to_bytes() + self.target.to_bytes()).hexdigest()[:16]

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the files, and return the description that `load` takes."""
        kind = "imported" if self.are_imported else "sentencepiece"
        both, source, target = TOKENIZER_FILES[kind]
        if self.source is self.target:
            source = target = both
        for name, tokenizer in {source: self.source, target: self.target}.items():
            write_bytes(folder / name, tokenizer.to_bytes())
        return {"type": kind, "source": source, "target": target} | ({"share_ids": True} if self.share_ids else {})

    @classmethod
    def load(cls, folder: Path, description: dict[str, Any]) -> "Tokenizers":
        source_path, target_path = folder / description["source"], folder / description["target"]
        if description.get("type") != "imported":
            return cls.from_files(source_path, target_path)
        source = ImportedTokenizer.load(source_path)
        target = source if target_path == source_path else ImportedTokenizer.load(target_path)
        return cls(source, target, description.get("share_ids") is True)

    @classmethod
    def from_files(cls, source_path: str | Path, target_path: str | Path) -> "Tokenizers":
        source = SentencePieceTokenizer.load(source_path)
        if target_path == source_path:
            return cls(source, source)
        target = SentencePieceTokenizer.load(target_path)
        return cls(source, source if source.to_bytes() == target.to_bytes() else target)


_PIECE, _TRAINER_SPEC = 1, 2  # fields of the model
_SPECIAL_NAMES = {"bos": 46, "eos": 47, "pad": 48}  # fields of the trainer's spec
_NORMAL, _CONTROL = 1, 3  # types of a piece


def normal_piece(text: str, score: float) -> bytes:
    return _piece(text, score, _NORMAL)


def special_piece(role: str) -> bytes:
    """The model's pad, bos or eos."""
    name = f"<nmt:{role}>"  # the usual name may be taken by a piece for text
    return _piece(name, 0, _CONTROL) + _field(_TRAINER_SPEC, _field(_SPECIAL_NAMES[role], name.encode()))


def _piece(text: str, score: float, kind: int) -> bytes:
    return _field(_PIECE, _field(1, text.encode()) + struct.pack("<BfBB", 2 << 3 | 5, score, 3 << 3, kind))


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
