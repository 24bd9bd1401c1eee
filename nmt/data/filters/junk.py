"""The rules that need only a pair's own text: mojibake, markup and copies."""

import re

import regex
from ftfy.badness import is_bad
from rapidfuzz.fuzz import ratio

from nmt.io.pairs import Pair

_MAX_COMPARED = 1000  # characters, since edit distance takes quadratic time
_MAX_NAME_WORDS = 4

# Each rule first looks for a character that most text lacks, which is many times faster than its full pattern.
_MAY_BE_GARBLED = re.compile(r"[^ ->@-\[\]-~](?:(?<=[^?ÄÖÜß-ÿ‘-„–—…«»€\xa0])|[^ -~]|(?<=\?)[?a-z])")
_GARBLED = re.compile(
    r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ufffd]|\\(?:u[\da-f]{4}|x[c-e][\da-f]\\x)"
    r"|(?:^|[ -])[A-Za-z]+\?+[a-z]+(?:[ ,.-]|$)|\?\? \?\?"  # M?dchen
)
_FOREIGN = r"[‰¸ˆⁿΣ\u0400-\u06ff\u2500-\u259f\u4e00-\u9fff\uff61-\uff9f]{1,2}"
_FOREIGN_IN_WORD = re.compile(rf"[A-Za-z]{_FOREIGN}[a-z]| {_FOREIGN}[a-z]{{2}}")  # fьr, f眉r
_WRONG_ENCODINGS = ("cp1252", "cp1250", "cp1251", "iso8859-2", "iso8859-15", "mac-roman", "cp437", "cp850", "koi8-r")

_MAY_BE_MARKUP = re.compile(r"[<&{}|»›•·=/@_#*;]")
_STRUCTURE = re.compile(
    r"</?(?:html|head|body|meta|link|title|script|style|iframe|div|p|h[1-6]|[uod]l|li|table|tbody|t[rdh]|form|input"
    r"|button|select|option|nav|header|footer|section|article)(?:\s[^<>]*)?/?>|<!--|<!doctype|<\?(?:php|xml)"
    r"|<(?:span|font) (?:class|style|color|face|size)=|^<a href[^<>]*>[^<>]*</a>$|&lt;/?\w+(?:&gt;| \w+=)",
    re.IGNORECASE,
)
_INLINE_HTML = re.compile(r"</?(?:a|b|br|i|u|em|strong|span|font|img)(?:\s[^<>]*)?/?>", re.IGNORECASE)
# Moses escapes these few in clean text.
_ENTITY = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#91|#93|#124);)(?:[A-Za-z]{2,8}|#x?[\da-fA-F]+);|&amp;#?\w+;")
_CODE = re.compile(
    r"\{\s*[\w-]+\s*:\s[^{}]*\}|\{[\w-]+:[^{}]*;|[a-z]:\s?(?:\d+(?:px|em)|#[\da-f]{3,6});|\{\s*\"\w+\"\s*:"  # CSS, JSON
    r"|\bfunction\b[\w ]*\([\w, ]*\)\s*\{|\b(?:var|let|const) \w+ ?= ?\S"
    r"|\b(?:document|window)\.\w+ ?[(=.]|(?:\.[a-z]\w+\(|\w\(['\")]).{,80};\s*\}?$"
)
_MENU_SEPARATOR = re.compile(r"\s[|»›>•·/]+\s|\w\|\w")
_TAG = re.compile(r"</?[\w:-]+(?:\s[^<>=]*=[^<>]*)?\s?/?>")
_ADDRESS = re.compile(r"(?:https?://|www\.)\S+|(?<!\S)[^\s@]+@[\w-]+\.\S+")
_LETTER = re.compile(r"[^\W\d_]")
_ALPHANUMERIC = regex.compile(r"[\p{L}\p{M}\p{N}]")
_WORD = regex.compile(r"[\p{Lu}\p{Ll}][\p{L}\p{M}]*|\p{Lo}{1,2}")


def is_mojibake(text: str) -> bool:
    """Whether the text was decoded with the wrong encoding, or lost characters on the way."""
    if not _MAY_BE_GARBLED.search(text):
        return False
    is_latin = len(text.encode()) < 1.25 * len(text)
    if _GARBLED.search(text) or (is_latin and _FOREIGN_IN_WORD.search(text)):
        return True
    return not text.isascii() and (is_bad(text) or any(_was_utf8(text, one) for one in _WRONG_ENCODINGS))


def is_markup(pair: Pair) -> bool:
    """Whether a side is a piece of a web page and not a sentence. Inline tags are fine if both sides have some."""
    source, target = pair
    if not (_LETTER.search(source) and _LETTER.search(target)):
        digits = [sorted(int(digit) for digit in text if digit.isdecimal()) for text in pair]
        return not digits[0] or digits[0] != digits[1]
    if not (_MAY_BE_MARKUP.search(both := source + target) or "www." in both):
        return False
    has_tags = [bool(_INLINE_HTML.search(text)) for text in pair]
    return has_tags[0] != has_tags[1] or any(map(_is_page_junk, pair))


def without_tags(text: str) -> str:
    return _TAG.sub(" ", text) if "<" in text else text


def similarity(source: str, target: str, at_least: float) -> float:
    """From 0 to 100, by edit distance. It is 0 if it is below `at_least`."""
    return ratio(source[:_MAX_COMPARED], target[:_MAX_COMPARED], score_cutoff=at_least)


def is_name(text: str) -> bool:
    """Whether the text may rightly be the same in two languages, as a name or a number is."""
    words = _WORD.findall(text)
    if not words or len(words) > _MAX_NAME_WORDS:
        return not words
    lower = sum(not word[0].isupper() for word in words)  # a name may have one, as in Rio de Janeiro
    return words[0][0].isupper() and words[-1][0].isupper() and lower <= (not text.endswith((".", "?", "!")))


def _was_utf8(text: str, encoding: str) -> bool:
    """Bytes are hardly ever valid UTF-8 by chance. ftfy knows fewer encodings, but also finds a garbled part."""
    try:
        repaired = text.encode(encoding).decode()
    except UnicodeError:
        return False
    return len(text) - len(repaired) > 2 or all(char < "\u0180" or "‐" <= char <= "™" for char in repaired)


def _is_page_junk(text: str) -> bool:
    if _STRUCTURE.search(text) or _ENTITY.search(text) or _CODE.search(text):
        return True
    items = _MENU_SEPARATOR.split(visible := without_tags(text))
    if len(items) > 2 and len(visible.split()) < 4 * len(items) and not visible.endswith((".", "?", "!")):
        return True
    letters = len(_ALPHANUMERIC.findall(_ADDRESS.sub("", visible)))
    return 4 * letters <= len("".join(visible.split()))
