"""Skip-gram's stored text: the kept words' ids, end to end."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nmt.embed import vocabulary as words_file
from nmt.embed.prepared import Preparation, read_manifest, reading
from nmt.embed.vocabulary import BREAK, Words
from nmt.errors import UserError

KIND = "tokens"
_TOKENS = "tokens.bin"


def write_tokens(preparation: Preparation, words: Words, text: Iterable[np.ndarray], origin: dict[str, Any]) -> None:
    has_pairs = False

    def stored(tokens: np.ndarray) -> memoryview:
        nonlocal has_pairs
        has_pairs = has_pairs or bool(((tokens[1:] != BREAK) & (tokens[:-1] != BREAK)).any())
        return tokens.astype("<i4").data

    preparation.write(words_file.FILE, words.lines())
    preparation.write(_TOKENS, map(stored, text))
    if not has_pairs:
        raise UserError("no line has two of the kept words; give running text, or lower min_count")
    preparation.finish(words=len(words), origin=origin)


class Tokens:
    def __init__(self, folder: Path) -> None:
        if not (manifest := read_manifest(folder, KIND)):
            raise UserError(f"{folder} holds no finished text; all ranks need the same output, on a disk they share")
        with reading(folder):
            self._folder, self._size = folder, manifest["sizes"][_TOKENS] // 4
            self.counts = Words.load(folder).counts

    def __len__(self) -> int:
        return int(self._size)

    def read(self, start: int, length: int) -> np.ndarray:
        with reading(self._folder):
            tokens = np.fromfile(self._folder / _TOKENS, "<i4", length, offset=4 * start)
            if not BREAK <= tokens.min() <= tokens.max() < len(self.counts):  # the kernel would trust them
                raise ValueError(f"{_TOKENS} has ids out of range")
        return tokens
