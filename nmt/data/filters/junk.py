"""The rules that need only a pair's own text: mojibake, markup and copies."""

import re

import regex
from ftfy.badness import is_bad
from rapidfuzz.fuzz import ratio

from nmt.io.pairs import Pair

_MAX_COMPARED = 1000  # characters, since edit distance takes quadratic time
_MAX_NAME_WORDS = 4

# Each rule first looks for a character that most text lacks, which is many times faster than its full pattern.
_MAY_BE_GARBLED = re.compile(r"[^ -\[\]-~\t](?:(?<=[^ß-ÿ])|[^ -~])|\?[?a-z]")
_GARBLED = re.compile(
    r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ufffd]|\\(?:u[\da-f]{4}|x[c-e][\da-f]\\x)"
    r"|(?:^| )[A-Za-z]+\?+[a-z]+(?:[ ,.]|$)"  # M?dchen
)
_FOREIGN_LETTER = re.compile(r"[A-Za-z][\u0370-\u06ff\u2500-\u259f\u4e00-\u9fff]{1,2}[a-z]")  # fьr, f眉r

_MAY_BE_MARKUP = re.compile(r"[<&{}|»›•·=/@_#*;]|www\.")
_STRUCTURE = re.compile(
    r"</?(?:html|head|body|meta|link|title|script|style|iframe|div|p|h[1-6]|[uod]l|li|table|tbody|t[rdh]|form|input"
    r"|button|select|option|nav|header|footer|section|article)(?:\s[^<>]*)?/?>|<!--|<!doctype|<\?(?:php|xml)",
    re.IGNORECASE,
)
_INLINE_HTML = re.compile(r"</?(?:a|b|br|i|u|em|strong|span|font|img)(?:\s[^<>]*)?/?>", re.IGNORECASE)
# Moses escapes these few in clean text.
_ENTITY = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#91|#93|#124);)(?:[A-Za-z]{2,8}|#x?[\da-fA-F]+);|&amp;#?\w+;")
_CODE = re.compile(
    r"\{\s*[\w-]+\s*:\s[^{}]*\}|\{[\w-]+:[^{}]*;|[a-z]:\s?(?:\d+(?:px|em)|#[\da-f]{3,6});|\{\s*\"\w+\"\s*:"  # CSS, JSON
    r"|\bfunction\b[\w ]*\([\w, ]*\)\s*\{|\b(?:var|let|const) \w+ ?= ?\S"
    r"|\b(?:document|window)\.\w+ ?[(=.]|\w\(.{,80}\);\s*\}?$"
)
_MENU_SEPARATOR = re.compile(r"\s[|»›>•·/]+\s|\w\|\w")
_TAG = re.compile(r"<[^<>]+>")
_ADDRESS = re.compile(r"(?:https?://|www\.)\S+|(?<!\S)[^\s@]+@[\w-]+\.\S+")
_ALPHANUMERIC = regex.compile(r"[\p{L}\p{M}\p{N}]")
_WORD = regex.compile(r"[\p{Lu}\p{Ll}][\p{L}\p{M}]*|\p{Lo}{1,2}")


def is_mojibake(text: str) -> bool:
    """Whether the text was decoded with the wrong encoding, or lost characters on the way."""
    if not _MAY_BE_GARBLED.search(text):
        return False
    is_latin = len(text.encode()) < 1.25 * len(text)
    return bool(_GARBLED.search(text) or (is_latin and _FOREIGN_LETTER.search(text)) or is_bad(text))


def is_markup(pair: Pair) -> bool:
    """Whether a side is a piece of a web page and not a sentence. Inline tags are fine if both sides have some."""
    if not any(_MAY_BE_MARKUP.search(text) or not _ALPHANUMERIC.search(text) for text in pair):
        return False
    has_tags = [bool(_INLINE_HTML.search(text)) for text in pair]
    return has_tags[0] != has_tags[1] or any(map(_is_page_junk, pair))


def similarity(source: str, target: str, at_least: float) -> float:
    """From 0 to 100, by edit distance. It is 0 if it is below `at_least`."""
    return ratio(source[:_MAX_COMPARED], target[:_MAX_COMPARED], score_cutoff=at_least)


def is_name(text: str) -> bool:
    """Whether the text may rightly be the same in two languages, as a name or a number is."""
    words = _WORD.findall(_TAG.sub(" ", text))
    return not words or (len(words) <= _MAX_NAME_WORDS and words[0][0].isupper() and words[-1][0].isupper())


def _is_page_junk(text: str) -> bool:
    if _STRUCTURE.search(text) or _ENTITY.search(text) or _CODE.search(text):
        return True
    items = _MENU_SEPARATOR.split(visible := _TAG.sub(" ", text))
    if len(items) > 2 and len(visible.split()) < 4 * len(items) and not visible.endswith((".", "?", "!")):
        return True
    letters = len(_ALPHANUMERIC.findall(_ADDRESS.sub("", visible)))
    return 4 * letters <= len("".join(visible.split()))
