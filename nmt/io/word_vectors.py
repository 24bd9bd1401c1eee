"""Word vector files: reads and writes word2vec's text and binary formats, and reads GloVe's headerless text."""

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

_MAX_WORD_BYTES = 1_000_000
_MAX_DIMENSION = 100_000
_NAME_HINT = "the name must end in .bin if, and only if, the file is binary"


class Vectors(NamedTuple):
    words: list[str]
    table: np.ndarray  # [words, dimension], in fp32


def is_binary(path: str) -> bool:
    return bool(re.search(r"\.bin(\.(gz|bz2|xz|zst))?$", path, re.IGNORECASE))


def iter_vectors(path: str, encoding: str = "utf-8") -> Iterator[WordVector]:
    """Stream each word with its vector. An error, such as truncation, is raised only when it is reached."""
    name, valid, non_ascii, undecodable = display_name(path), 0, 0, dict[int, str]()
    entries = _read_binary(path, encoding) if is_binary(path) else _read_text(path, encoding)
    for number, (word, vector) in enumerate(entries, 1):
        if not np.isfinite(vector).all():
            raise UserError(f"{name} has a number that is not finite in the vector of {word[:50]!r}; fix it")
        if UNDECODABLE in word:
            undecodable[number] = word
        else:
            valid, non_ascii = valid + 1, non_ascii + (not word.isascii())
            yield word, vector
    # word2vec truncates long words by bytes, which breaks only their ends. A wrong encoding breaks all non-ASCII words.
    misencoded = [number for number, word in undecodable.items() if UNDECODABLE in word[:-1] or len(word) == 1]
    if len(misencoded) > non_ascii:
        raise UserError(
            f"word {misencoded[0]} of {name} is not {encoding} text; convert the file with nmt-embed's encoding option"
        )
    if undecodable:
        number, word = next(iter(undecodable.items()))
        log.warning(
            f"{len(undecodable):,} word(s) of {name} are skipped, as they end in mid-character or are not {encoding} "
            f"text. The first is word {number}, {word.replace(UNDECODABLE, '?')[:50]!r}."
        )
    if not valid:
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
    """Write text or binary, by the file name. Text has nine digits, so fp32 round-trips exactly in both."""
    row_format, binary = " %.9g" * dimension, is_binary(path)
    with catch_write_errors(path):
        (folder := Path(path).resolve().parent).mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder, glob.escape(Path(path).name))
    with atomic_path(Path(path)) as partial, xopen(partial, "wb", threads=0) as file:
        file.write(f"{count} {dimension}\n".encode())
        for word, vector in entries:
            values = b" " + vector.astype("<f4").tobytes() if binary else (row_format % (*vector.tolist(),)).encode()
            file.write(word.replace(" ", "_").encode() + values + b"\n")  # a space would end the word


def _parse_header(line: bytes) -> tuple[int, int] | None:
    match = re.fullmatch(rb"\s*(\d{1,18})\s+(\d{1,18})\s*", line)
    return (int(match[1]), int(match[2])) if match and 0 < int(match[2]) <= _MAX_DIMENSION else None


def _read_text(path: str, encoding: str) -> Iterator[WordVector]:
    name, lines = display_name(path), _numbered_lines(path, encoding)
    if not (first := next(lines, None)):
        return
    header, seen = _parse_header(first[1]), 0
    has_words, has_fractions = bool(header), False
    count, dimension = header or (None, max(len(first[1].split()) - 1, 1))
    for number, line in lines if header else chain([first], lines):
        word, *fields = line.split()
        # Some of GloVe's own words contain spaces, such as ". . .". A surplus number is an error.
        while len(fields) > dimension and _parse_floats(fields[:1]) is None:
            word += b" " + fields.pop(0)
        if len(fields) != dimension:
            raise UserError(
                f"{name}, line {number} has {len(fields)} numbers, and the dimension is {dimension}; "
                "each line is a word and its numbers, with spaces between"
            )
        if (vector := _parse_floats(fields)) is None:
            invalid = next(field for field in fields if _parse_floats([field]) is None).decode(errors="replace")[:20]
            hint = "each line is a word and its numbers" if invalid.isprintable() else _NAME_HINT
            raise UserError(f"{name}, line {number} has {invalid!r} where a number such as 0.25 belongs; {hint}")
        seen += 1
        if not has_words:  # integers may be words, such as the nodes of a graph
            has_words, has_fractions = _parse_floats([word]) is None, has_fractions or b"." in word
        yield word.decode(errors="surrogatepass"), vector
    if has_fractions and not has_words:
        log.warning(f"{name} has only numbers, so the first of each line is read as its word.")
    if count not in (None, seen):
        raise UserError(f"{name} has {seen} vectors, and its first line says {count}; it is truncated, or was edited")


def _numbered_lines(path: str, encoding: str) -> Iterator[tuple[int, bytes]]:
    """Yield lines as bytes, whose `split` uses only ASCII whitespace. A word may contain any other."""
    try:
        for number, line in read_numbered_lines(path, encoding, is_strict=False):
            if UNDECODABLE in line.lstrip().replace("\t", " ").partition(" ")[2]:  # only the word may be truncated
                raise EncodingError(f"{display_name(path)}, line {number} is not {encoding} text; save it as UTF-8")
            yield number, line.encode(errors="surrogatepass")
    except EncodingError as error:
        raise UserError(f"{error}; or if it is word2vec's binary, give it a name that ends in .bin") from None


def _parse_floats(fields: list[bytes]) -> np.ndarray | None:
    try:
        with np.errstate(over="ignore"):
            return np.array(list(map(float, fields)), np.float32)
    except ValueError:
        return None


def _read_binary(path: str, encoding: str) -> Iterator[WordVector]:
    with open_binary(path) as file:
        if not (header := _parse_header(file.readline(100))):
            raise UserError(f"{path} does not start with a count and a dimension, as word2vec's files do; {_NAME_HINT}")
        count, dimension = header
        for number in range(1, count + 1):
            word, numbers = _read_word(file), file.read(4 * dimension)
            if number == 1 and re.fullmatch(rb"[-+.\deE\s]{8,}", numbers):  # text would be read as nonsense
                raise UserError(f"{path} is text; {_NAME_HINT}")
            if not word or len(numbers) < 4 * dimension:
                raise UserError(f"{path} ends within vector {number} of {count}, so it is truncated; {_NAME_HINT}")
            try:
                yield word.decode(encoding, MARK_UNDECODABLE), np.frombuffer(numbers, "<f4")
            except LookupError:
                raise UserError(f"unknown encoding {encoding!r}; use a name such as utf-8 or latin-1") from None
        if file.read(100).strip():
            raise UserError(f"{path} continues after the {count} vectors that its first line announces; {_NAME_HINT}")


def _read_word(file: BinaryIO) -> bytes:
    """Read up to a space, and drop the line feed that may end the previous vector."""
    word = bytearray()
    while (byte := file.read(1)) not in (b" ", b"") and len(word) < _MAX_WORD_BYTES:
        word += byte
    return bytes(word).removeprefix(b"\n")
