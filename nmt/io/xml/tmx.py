"""TMX translation memories as corpora, read as a stream."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from xml.parsers.expat import ExpatError

from nmt.errors import UserError
from nmt.io.lines import MARK_UNDECODABLE, UNDECODABLE, check_line_size, display_name, open_binary
from nmt.io.pairs import PairRow
from nmt.io.xml.parser import create_parser, describe, xml_encoding
from nmt.log import log
from nmt.text.languages import match_language, parse_language

_BLOCK_BYTES = 1 << 16
_SUFFIX = re.compile(r"\.tmx(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
# XML forbids control characters, but tools export those that Word's documents had.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]|&#x0*(?:[0-8bcefBCEF]|1[0-9a-fA-F]);")
_NATIVE_CODES = ("bpt", "ept", "ph", "it", "ut")
_BETWEEN_WORDS = re.compile(r"(?<=[\w.,:;!?])\0++(?=[^\W\u0e00-\u0eff\u2e80-\ud7ff])")  # often a line break or a tab
_XML_LANG = "http://www.w3.org/XML/1998/namespace lang"


def has_tmx_name(path: str) -> bool:
    return bool(_SUFFIX.search(str(path)))


def is_tmx(first_rows: list[str]) -> bool:
    return (
        bool(first_rows) and "\t" not in first_rows[0] and first_rows[0].startswith(("<?xml ", "<tmx", "<!DOCTYPE tmx"))
    )


def read_xml_blocks(path: str) -> Iterator[str]:
    """Decode a file by its BOM or declaration."""
    with open_binary(path) as file:
        blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
        first = next(blocks, b"")
        encoding, rest = xml_encoding(first, path), ""
        for block in codecs.iterdecode(chain([first], blocks), encoding, MARK_UNDECODABLE):
            text = rest + block
            end = at if (at := text.find("&", -10)) >= 0 else len(text)  # keep a character reference in one block
            yield text[:end]
            rest = text[end:]
        yield rest


def parse_tmx(blocks: Iterable[str], path: str, languages: Sequence[str | None], option: str) -> Iterator[PairRow]:
    """A language that is None comes from the header's srclang, or is the only other one. `option` names them."""
    name, reader = display_name(path), _UnitReader()
    source, target = languages
    found: dict[str, None] = {}
    pairs = skipped = 0

    def language_error(problem: str) -> UserError:
        listed = ", ".join(found) or "none"
        return UserError(f"{name} {problem}; its languages are {listed}, so name two of them, as in {option}=[en,de]")

    for line, texts in reader.read(blocks, name):
        found |= dict.fromkeys(texts)
        codes = tuple(texts)
        if not (source or target or reader.source_lang):
            raise language_error("does not say which language is the source")
        if not source and reader.source_lang and not (target and _find(target, (reader.source_lang,))):
            source = reader.source_lang
        chosen = [language and _find(language, codes) for language in (source, target)]
        if not (source and target):
            known = _find(source or target or "", tuple(found))
            if len(others := [code for code in found if code != known]) > 1:
                raise language_error(f"has no single language to pair with {source or target}")
            chosen[bool(source)] = others[0] if others else None
        if chosen[0] in texts and chosen[1] in texts and chosen[0] != chosen[1]:
            row = PairRow(line, texts[chosen[0] or ""], texts[chosen[1] or ""])
            check_line_size(max(row.source, row.target, key=len), name, line)
            pairs += 1
            yield row
        else:
            skipped += 1
    if skipped and not pairs:
        raise language_error(f"has no unit in both {source or 'a source language'} and {target or 'another language'}")
    if skipped:
        log.warning(f"{skipped:,} unit(s) of {name} are skipped, as they lack one of the two languages.")


def read_tmx_texts(path: str) -> Iterator[str]:
    """The texts in all languages."""
    return (text for _, texts in _UnitReader().read(read_xml_blocks(path), path) for text in texts.values())


@lru_cache(maxsize=1024)
def _find(language: str, codes: tuple[str, ...]) -> str | None:
    """`pt` matches pt-PT and pt-BR, but those two do not match each other."""

    def region(code: str) -> str:
        return parsed.region if (parsed := parse_language(code)) else ""

    return match_language(language, tuple(one for one in codes if region(one) in ("", region(language) or region(one))))


class _UnitReader:
    def __init__(self) -> None:
        self.source_lang: str | None = None
        self._parser = create_parser()
        self._parser.StartElementHandler, self._parser.EndElementHandler = self._start, self._end
        self._units: list[tuple[int, dict[str, str]]] = []  # each one's line, and its text by language
        self._texts: dict[str, str] = {}
        self._pieces: list[str] = []
        self._language, self._line, self._code_depth, self._has_root = "", 0, 0, False

    def read(self, blocks: Iterable[str], name: str) -> Iterator[tuple[int, dict[str, str]]]:
        has_started = False
        try:
            for block in blocks:
                text, bad_byte, _ = (block if has_started else block.lstrip("\ufeff \r\n")).partition(UNDECODABLE)
                has_started = has_started or bool(text)
                self._parser.Parse(_CONTROL.sub(" ", text), False)
                if bad_byte:
                    raise ExpatError("this is not text in the encoding that the file declares; save it as UTF-8")
                yield from self._units
                self._units.clear()
            self._parser.Parse("", True)
        except ExpatError as error:
            raise UserError(f"{name}, line {self._parser.CurrentLineNumber}: {describe(error)}") from None
        yield from self._units

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        name = name.rpartition(" ")[2]
        if not self._has_root and name != "tmx":
            raise ExpatError(f"this is not TMX, since its root is <{name}>")
        self._has_root = True
        if name == "tuv":
            self._language = _normalize(attributes.get(_XML_LANG) or attributes.get("lang", ""))
        elif name == "seg":
            self._parser.CharacterDataHandler = self._pieces.append
        elif name == "tu":
            self._line, self._texts = self._parser.CurrentLineNumber, {}
        elif name in _NATIVE_CODES:
            self._pieces += ["\0"] * (name == "ph" and not self._code_depth)
            self._code_depth += 1
            self._parser.CharacterDataHandler = None
        elif name == "header" and attributes.get("srclang", "*all*").lower() != "*all*":
            self.source_lang = _normalize(attributes["srclang"])

    def _end(self, name: str) -> None:
        name = name.rpartition(" ")[2]
        if name == "seg":
            self._parser.CharacterDataHandler = None
            text = "".join(self._pieces)
            text = _BETWEEN_WORDS.sub(" ", text).replace("\0", "") if "\0" in text else text
            self._texts.setdefault(self._language, re.sub(r"[ \t\r\n]{2,}|[\t\r\n]", " ", text.strip()))
            self._pieces.clear()
        elif name == "tu":
            self._units.append((self._line, self._texts))
        elif name in _NATIVE_CODES:
            self._code_depth -= 1
            self._parser.CharacterDataHandler = None if self._code_depth else self._pieces.append


def _normalize(code: str) -> str:
    return code.strip().lower().replace("_", "-")
