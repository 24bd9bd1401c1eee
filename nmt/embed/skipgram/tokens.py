"""Skip-gram's binarized corpus: one flat file of word ids."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nmt.embed.prepared import PreparedWriter, explain_damage, read_manifest
from nmt.embed.vocabulary import EOL_ID, VOCABULARY_FILE, WordVocab
from nmt.errors import UserError

KIND = "tokens"
_TOKENS = "tokens.bin"


def write_tokens(writer: PreparedWriter, words: WordVocab, text: Iterable[np.ndarray], origin: dict[str, Any]) -> None:
    has_pairs = False

    def to_bytes(tokens: np.ndarray) -> memoryview:
        nonlocal has_pairs
        has_pairs = has_pairs or bool(((tokens[1:] != EOL_ID) & (tokens[:-1] != EOL_ID)).any())
        return tokens.astype("<i4").data

    writer.write(VOCABULARY_FILE, words.serialize())
    writer.write(_TOKENS, map(to_bytes, text))
    if not has_pairs:
        raise UserError("no line has two of the kept words; give running text, or lower min_count")
    writer.finish(words=len(words), origin=origin)


class TokenFile:
    def __init__(self, folder: Path) -> None:
        if not (manifest := read_manifest(folder, KIND)):
            raise UserError(f"{folder} holds no finished text; all ranks need the same output, on a disk they share")
        with explain_damage(folder):
            self._folder, self._size = folder, manifest["sizes"][_TOKENS] // 4
            self.counts = WordVocab.load(folder).counts

    def __len__(self) -> int:
        return int(self._size)

    def read(self, start: int, length: int) -> np.ndarray:
        with explain_damage(self._folder):
            tokens = np.fromfile(self._folder / _TOKENS, "<i4", length, offset=4 * start)
            if not EOL_ID <= tokens.min() <= tokens.max() < len(self.counts):  # the kernel has no bounds check
                raise ValueError(f"{_TOKENS} has ids out of range")
        return tokens
