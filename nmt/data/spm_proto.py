"""Adding pieces to a SentencePiece model, which its library cannot do.

A model is a protocol buffer, and fields that are written after one are merged into it. The numbers are those of
sentencepiece_model.proto.
"""

import struct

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
