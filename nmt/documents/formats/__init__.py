"""A module for each format. Its `parse(text, target_lang)` returns a `Document`.

To add a format, write that function, and list it in `FORMATS` and in `DOCUMENT_FORMATS` (decode/config.py).
"""

from collections.abc import Callable
from pathlib import PurePath
from pkgutil import resolve_name
from typing import NamedTuple

from nmt.documents.units import Document
from nmt.errors import UserError, unknown
from nmt.io.outputs import COMPRESSIONS
from nmt.text.languages import Language, parse_language


class Format(NamedTuple):
    parser: str  # imported on first use, since its library may be missing
    suffixes: tuple[str, ...]
    is_bilingual: bool = False  # the source stays, and the output is written beside it


FORMATS = {
    "text": Format("plain_text:parse", (".txt",)),
    "html": Format("html:parse", (".html", ".htm", ".xhtml")),
    "markdown": Format("markdown:parse", (".md", ".markdown")),
    "srt": Format("subtitles:parse_srt", (".srt",)),
    "vtt": Format("subtitles:parse_vtt", (".vtt",)),
    "po": Format("po:parse", (".po", ".pot"), is_bilingual=True),
    "xliff": Format("xliff:parse", (".xlf", ".xliff"), is_bilingual=True),
    "json": Format("json_strings:parse", (".json",)),
}
_BOM = "\ufeff"


def format_of(path: str) -> str | None:
    """By the suffix, in any case, and before that of any compression."""
    name = PurePath(path.lower())
    suffix = PurePath(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix
    return next((format for format in FORMATS if suffix in FORMATS[format].suffixes), None)


def load_parser(format: str) -> Callable[[str, str | None], Document]:
    if format not in FORMATS:
        raise unknown("input_format", str(format), FORMATS)
    try:
        return resolve_name(f"{__name__}.{FORMATS[format].parser}")
    except ModuleNotFoundError as error:
        raise UserError(
            f"input_format={format} needs the module {error.name}; run: pip install 'nmt[documents]'"
        ) from None


def parse_document(text: str, format: str, target_lang: str | None = None) -> Document:
    """The parser sees no BOM, and gets the language as a BCP 47 tag, however the user has spelled it."""
    units, render, warnings = load_parser(format)(text.removeprefix(_BOM), _language_tag(target_lang))
    bom = _BOM * text.startswith(_BOM)
    return Document(units, lambda translations: bom + render(translations), warnings)


def _language_tag(code: str | None) -> str | None:
    if not (code and (language := parse_language(code))):
        return None
    if language.language != "zh" and language.script == Language(language.language).likely().script:
        language = language._replace(script="")  # NLLB's deu_Latn is de
    return "-".join(filter(None, language))
