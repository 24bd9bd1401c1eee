"""The XML parser for all user files. It loads no DTD or external entity, and bounds the expansion of entities."""

import codecs
import re
from xml.parsers import expat

from nmt.errors import UserError

_MAX_ENTITY = 200  # characters
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*?encoding\s*=\s*["']((?!utf)[\w.-]+)""", re.IGNORECASE)


def xml_encoding(start: bytes, name: str) -> str:
    """By a file's BOM or declaration. Editors that save as UTF-8 leave a false `UTF-16` in the latter."""
    if start.startswith((codecs.BOM_UTF16_LE, b"<\0", codecs.BOM_UTF16_BE, b"\0<")):
        return "utf-16-le" if start[0] in b"\xff<" else "utf-16-be"
    encoding = declared[1].decode() if (declared := _DECLARED_ENCODING.match(start)) else "utf-8"
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(f"{name} declares the unknown encoding {encoding}; save it as UTF-8") from None
    return encoding


def create_parser() -> expat.XMLParserType:
    """It takes UTF-8 whatever the file declares. An element's name is its namespace, a space, and its local name."""
    parser = expat.ParserCreate("utf-8", namespace_separator=" ")
    parser.buffer_text = True
    parser.EntityDeclHandler = _check_entity
    parser.ExternalEntityRefHandler = lambda *_: _refuse("it uses an external entity, which nmt never loads")
    parser.SkippedEntityHandler = lambda name, _: _refuse(f"&{name}; is not declared in the file, and nmt loads no DTD")
    return parser


def describe(error: expat.ExpatError) -> str:
    return f"this is not valid XML: {expat.ErrorString(error.code)}" if hasattr(error, "code") else str(error)


def _check_entity(name: str, is_parameter: bool, value: str | None, *_: object) -> None:
    if value and not is_parameter and (len(value) > _MAX_ENTITY or "&" in value or "<" in value):
        _refuse(f"the entity {name} must be plain text of at most {_MAX_ENTITY} characters; write it out in place")


def _refuse(cause: str) -> int:
    raise expat.ExpatError(cause)
