"""JSON files of a program's strings: i18next, Chrome's messages.json, ARB, and any nested objects and arrays."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nmt.documents.formats.common import combine
from nmt.documents.formats.messages.message import parse_message
from nmt.documents.formats.messages.syntax import CHROME, ICU, ICU_CHOICE, PLAIN, Syntax
from nmt.documents.units import Document, ParseError, splice

_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*+:)?|[\[\]{}]')
_METADATA_KEY = re.compile(r"@.*|//.*|_+comments?_*|\$(?:schema|id|ref|comment)")
_MESSAGE_KEYS = {"message", "defaultMessage"}  # Chrome's and FormatJS's
_NOTE_KEYS = {"description", "placeholders", "meaning"}
_CODE_KEY = re.compile(r"(?:.*_)?(?:id|locale|lang|language|code|dir|icon|class(?:name)?)s?", re.IGNORECASE)
# Such as arrow-left, but not a word with a usual prefix or ending, such as e-mail or read-only.
_KEBAB_CASE = (
    r"(?!(?:[a-z]|co|re|pre|non|self|anti|multi|semi|well|one|two)-)[a-z][a-z\d]*+(?:--?[a-z\d]++)++"
    r"(?<!\w\wed)(?<!ing)(?<!able)(?<!ly)(?<!-in)(?<!-free)(?<!-date)"
)
_NOT_TEXT = re.compile(
    r"(?:[a-z][a-z\d+]*+://|(?:data|mailto|tel|urn):|\.{0,2}/)\S++"  # an address
    r"|(?:application|audio|font|image|multipart|text|video)/(?!(?:audio|image|text|video)$)[a-z\d.+*-]++"  # MIME types
    rf"|(?:(?:([a-z]++) (?=\1-))?{_KEBAB_CASE} ?)+"  # or a list of CSS classes, such as btn btn-primary
    r"|#[\da-fA-F]{3,8}|(?:rgb|hsl)a?\([^()]*+\)"  # a colour
    r"|[a-z]{2,3}(?:[-_](?:[A-Z]{2}|Latn|Cyrl|Arab|Han[st]|\d{3}))++|ltr|rtl|true|false|null"
    r"|(?=[^_]*+_)[a-zA-Z][a-zA-Z\d_]*+|[a-z]++(?:[A-Z][a-z\d]*+)++|[a-zA-Z]\w++(?:[.:]\w++)++"  # an identifier
    r"|(?=\D*+\d)[\da-f-]{8,}+|[\d.]++(?:px|r?em|pt|ms)|(?=.*(?:MM|YY|yy|mm))[YyMDdHhmsa :/.,-]++"  # or a date's format
)


def parse(text: str, target_lang: str | None) -> Document:
    content = _load(text)
    message_key = _message_key(content)
    values = list(_values(text, message_key))
    syntax = _syntax(content, message_key, [value for value, _ in values])
    escapes_all = text.isascii() and bool(re.search(r"\\u(?!00[0-7])", text))

    def encode(value: str) -> str:
        return json.dumps(value, ensure_ascii=escapes_all or bool(re.search("[\ud800-\udfff]", value)))

    def assemble(outputs: list[str]) -> str:
        changed = ((where, new) for (old, where), new in zip(values, outputs, strict=True) if new != old)
        return splice(text, ((*where, encode(new)) for where, new in changed))

    return combine([parse_message(value, syntax) for value, _ in values], assemble)


def _load(text: str) -> Any:
    try:
        return json.loads(text, parse_int=float)  # int() refuses very long numbers
    except json.JSONDecodeError as error:
        is_comment = text.startswith(("//", "/*"), error.pos)
        cause = "comments are not allowed" if is_comment else error.msg.removesuffix(" at").removesuffix(" starting")
        raise ParseError(error.lineno, f"this is not valid JSON: {cause[0].lower()}{cause[1:]}") from None
    except RecursionError:
        raise ParseError(1, "the JSON is nested too deeply") from None


def _message_key(content: Any) -> str | None:
    """The key that holds the text, if each entry of the file is an object with a message and notes."""
    entries = list(content.values()) if isinstance(content, dict) else []
    for key in _MESSAGE_KEYS:
        usual = sum(isinstance(one, dict) and key in one and one.keys() <= {key, *_NOTE_KEYS} for one in entries)
        if usual and 10 * usual >= 9 * len(entries):
            return key
    return None


def _syntax(content: Any, message_key: str | None, values: list[str]) -> Syntax:
    """Braces are special in all the messages of a file, or in none."""
    has_braces = any("{" in value for value in values)
    if message_key == "message" and not any(map(ICU_CHOICE.search, values)):
        return CHROME._replace(escapes={**CHROME.escapes, **ICU.escapes}) if has_braces else CHROME
    is_arb = isinstance(content, dict) and any(key.startswith("@") for key in content)
    return ICU if is_arb or message_key or has_braces else PLAIN


def _values(text: str, message_key: str | None) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield each value to translate, with its range. The text is valid JSON, so strings and brackets suffice."""
    key, is_metadata = "", False
    outer: list[tuple[str, bool]] = []  # those two, as each open bracket found them
    for token in _TOKEN.finditer(text):
        if token[0] in "[{":
            outer.append((key, is_metadata))
        elif not token["string"]:
            key, is_metadata = outer.pop()
        elif token["colon"]:
            key = json.loads(token["string"])
            is_note = bool(message_key) and len(outer) == 2 and key != message_key
            is_metadata = outer[-1][1] or is_note or bool(_METADATA_KEY.fullmatch(key))
        elif not is_metadata and _is_text(key, value := json.loads(token[0])):
            yield value, token.span()


def _is_text(key: str, value: str) -> bool:
    return not (_NOT_TEXT.fullmatch(value) or (re.fullmatch(r"[a-z][a-z\d-]*+", value) and _CODE_KEY.fullmatch(key)))
