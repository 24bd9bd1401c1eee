"""Files of word vectors. word2vec's text and binary are read and written. GloVe's text, with no header, is read."""

import glob
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from xopen import xopen

from nmt.errors import UserError
from nmt.io.files import atomic_path, catch_write_errors, remove_partial_files
from nmt.io.lines import MARK_UNDECODABLE, UNDECODABLE, EncodingError, display_name, open_binary, read_numbered_lines
from nmt.log import log

WordVector = tuple[str, np.ndarray]

_LONGEST_WORD = 1_000_000  # bytes
_LARGEST_DIMENSION = 100_000
_NAMING = "a binary file's name must end in .bin, and no other's"


class Vectors(NamedTuple):
    words: list[str]
    table: np.ndarray  # [words, dimension], in fp32


def is_binary(path: str) -> bool:
    return bool(re.search(r"\.bin(\.(gz|bz2|xz|zst))?$", path, re.IGNORECASE))


def iter_vectors(path: str, encoding: str = "utf-8") -> Iterator[WordVector]:
    """One word and its vector at a time. A fault, such as a missing end, is found only as it is reached."""
    name, sound, beyond_ascii, broken = display_name(path), 0, 0, dict[int, str]()
    entries = _read_binary(path, encoding) if is_binary(path) else _read_text(path, encoding)
    for number, (word, vector) in enumerate(entries, 1):
        if not np.isfinite(vector).all():
            raise UserError(f"{name} has a number that is not finite in the vector of {word[:50]!r}; mend it")
        if UNDECODABLE in word:
            broken[number] = word
        else:
            sound, beyond_ascii = sound + 1, beyond_ascii + (not word.isascii())
            yield word, vector
    # word2vec cuts a long word at a byte, so at its end. Another encoding spoils words anywhere, and leaves none sound.
    spoilt = [number for number, word in broken.items() if UNDECODABLE in word[:-1] or len(word) == 1]
    if len(spoilt) > beyond_ascii:
        raise UserError(
            f"word {spoilt[0]} of {name} is not {encoding} text; convert the file with nmt-embed and its encoding key"
        )
    if broken:
        number, word = next(iter(broken.items()))
        log.warning(
            f"{len(broken):,} word(s) of {name} are left out, as they are cut in mid-character or are not {encoding} "
            f"text. The first is word {number}, {word.replace(UNDECODABLE, '?')[:50]!r}."
        )
    if not sound:
        raise UserError(f"{name} holds no vectors; give a word2vec or GloVe file")


def read_vectors(path: str, encoding: str = "utf-8") -> Vectors:
    words, numbers, repeats = dict[str, None](), bytearray(), 0
    for word, vector in iter_vectors(path, encoding):
        if word in words:
            repeats += 1
        else:
            words[word] = None
            numbers += vector.data
    if repeats:
        log.warning(f"{display_name(path)} lists {repeats} word(s) again; each keeps its first vector.")
    return Vectors(list(words), np.frombuffer(numbers, np.float32).reshape(len(words), -1))


def write_vectors(path: str, count: int, dimension: int, entries: Iterable[WordVector]) -> None:
    """Text has nine digits, so that both formats give every number back exactly."""
    numbers, has_bytes = " %.9g" * dimension, is_binary(path)
    with catch_write_errors(path):
        (folder := Path(path).resolve().parent).mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder, glob.escape(Path(path).name))
    with atomic_path(Path(path)) as partial, xopen(partial, "wb", threads=0) as file:
        file.write(f"{count} {dimension}\n".encode())
        for word, vector in entries:
            values = b" " + vector.astype("<f4").tobytes() if has_bytes else (numbers % (*vector.tolist(),)).encode()
            file.write(word.replace(" ", "_").encode() + values + b"\n")  # a space would end the word


def _header(line: bytes) -> tuple[int, int] | None:
    found = re.fullmatch(rb"\s*(\d{1,18})\s+(\d{1,18})\s*", line)
    return (int(found[1]), int(found[2])) if found and 0 < int(found[2]) <= _LARGEST_DIMENSION else None


def _read_text(path: str, encoding: str) -> Iterator[WordVector]:
    name, lines = display_name(path), _numbered_lines(path, encoding)
    if not (first := next(lines, None)):
        return
    header, found = _header(first[1]), 0
    has_words, has_fractions = bool(header), False
    count, dimension = header or (None, max(len(first[1].split()) - 1, 1))
    for number, line in lines if header else chain([first], lines):
        word, *fields = line.split()
        # Some of GloVe's own words hold spaces, as ". . ." does. A number among them is taken for a fault.
        while len(fields) > dimension and _numbers(fields[:1]) is None:
            word += b" " + fields.pop(0)
        if len(fields) != dimension:
            raise UserError(
                f"{name}, line {number} has {len(fields)} numbers, and the dimension is {dimension}; "
                "each line is a word and its numbers, with spaces between"
            )
        if (vector := _numbers(fields)) is None:
            odd = next(field for field in fields if _numbers([field]) is None).decode(errors="replace")[:20]
            cure = "each line is a word and its numbers" if odd.isprintable() else _NAMING
            raise UserError(f"{name}, line {number} has {odd!r} where a number such as 0.25 belongs; {cure}")
        found += 1
        if not has_words:  # whole numbers may be words, as the nodes of a graph are
            has_words, has_fractions = _numbers([word]) is None, has_fractions or b"." in word
        yield word.decode(errors="surrogatepass"), vector
    if has_fractions and not has_words:
        log.warning(f"{name} has only numbers, so the first of each line is taken for its word.")
    if count not in (None, found):
        raise UserError(f"{name} has {found} vectors, and its first line says {count}; it is truncated, or was edited")


def _numbered_lines(path: str, encoding: str) -> Iterator[tuple[int, bytes]]:
    """As bytes, since a word may hold any white space but ASCII's."""
    try:
        for number, line in read_numbered_lines(path, encoding, is_strict=False):
            if UNDECODABLE in line.lstrip().replace("\t", " ").partition(" ")[2]:  # a word may be cut, but no number
                raise EncodingError(f"{display_name(path)}, line {number} is not {encoding} text; save it as UTF-8")
            yield number, line.encode(errors="surrogatepass")
    except EncodingError as error:
        raise UserError(f"{error}; or if it is word2vec's binary, give it a name that ends in .bin") from None


def _numbers(fields: list[bytes]) -> np.ndarray | None:
    try:
        with np.errstate(over="ignore"):
            return np.array(list(map(float, fields)), np.float32)
    except ValueError:
        return None


def _read_binary(path: str, encoding: str) -> Iterator[WordVector]:
    with open_binary(path) as file:
        if not (header := _header(file.readline(100))):
            raise UserError(f"{path} does not start with a count and a dimension, as word2vec's files do; {_NAMING}")
        count, dimension = header
        for number in range(1, count + 1):
            word, numbers = _read_word(file), file.read(4 * dimension)
            if number == 1 and re.fullmatch(rb"[-+.\deE\s]{8,}", numbers):  # text would be read as nonsense
                raise UserError(f"{path} is text; {_NAMING}")
            if not word or len(numbers) < 4 * dimension:
                raise UserError(f"{path} ends within vector {number} of {count}, so it is truncated; {_NAMING}")
            try:
                yield word.decode(encoding, MARK_UNDECODABLE), np.frombuffer(numbers, "<f4")
            except LookupError:
                raise UserError(f"unknown encoding {encoding!r}; use a name such as utf-8 or latin-1") from None
        if file.read(100).strip():
            raise UserError(f"{path} goes on after the {count} vectors that its first line announces; {_NAMING}")


def _read_word(file: BinaryIO) -> bytes:
    """Up to a space. The vector before it may end in a line feed."""
    word = bytearray()
    while (byte := file.read(1)) not in (b" ", b"") and len(word) < _LONGEST_WORD:
        word += byte
    return bytes(word).removeprefix(b"\n")
