"""Unicode normalization and truecasing of a model's input, and cleaning of its output."""

import re
import unicodedata
from collections.abc import Callable, Iterator

import regex

_JOINING = r"\p{Arabic}\p{Syriac}\u0900-\u0dff"  # in these scripts, a joiner or a non-joiner is part of the spelling
INVISIBLE = regex.compile(
    rf"(?!(?<=[{_JOINING}])[\u200c\u200d])[[\p{{Default_Ignorable_Code_Point}}\p{{Cc}}]--[\s\x1c-\x1f]]", regex.V1
)
_SPECIAL_SPACES = re.compile(r"\s{2,}|[^\S ]")
_COMPATIBILITY_FORMS = re.compile("[\ufb00-\ufb06０-９Ａ-Ｚａ-ｚ]+")  # ligatures, and full-width letters and digits
_ACCENT_AS_APOSTROPHE = re.compile(r"[`´](?<=\w.)(?=\w)")
_WORD = regex.compile(r"(?<![\w'’])\p{L}[\p{L}\p{M}]*+|(?<=\W['’]|^['’])\p{L}[\p{L}\p{M}]*+")
_FIRST_LETTER = regex.compile(r"^\W*+\p{L}")
_MIN_CAPITALS, _CAPITALS_PER_LOWERCASE = 4, 9
_CAPITAL = "[A-ZÀ-ÖØ-Þ\u0391-\u03a9\u0400-\u042f]"  # Latin, Greek and Cyrillic
find_words_in_capitals = re.compile(rf"{_CAPITAL}{_CAPITAL},? (?:[AI] )?{_CAPITAL}{_CAPITAL}").search
_WORD_IN_CAPITALS = r"\p{Lu}++(?:['’/-]\p{Lu}++)*+(?!\w)"
_PHRASE_IN_CAPITALS = regex.compile(rf"(?<![\w'’-]){_WORD_IN_CAPITALS}(?:,? {_WORD_IN_CAPITALS})++")
_MIN_COMMON_LETTERS = 6
_CONTROLS = re.compile(" ?[\x00-\x1f\x7f-\x9f\u2028\u2029][ \x00-\x1f\x7f-\x9f\u2028\u2029]*")

# ASCII replacements for typographic punctuation that a vocabulary lacks.
ASCII_PUNCTUATION = (
    dict.fromkeys("‘’‚‛ʼ′", "'")
    | dict.fromkeys("“”„‟«»″", '"')
    | dict.fromkeys("‐‑‒–—―−", "-")
    | {"\N{HORIZONTAL ELLIPSIS}": "..."}
)


def normalize(text: str) -> str:
    """Remove invisible characters, collapse whitespace, and convert to NFC."""
    if not text.isprintable() or not text.isascii():
        text = _COMPATIBILITY_FORMS.sub(lambda odd: unicodedata.normalize("NFKC", odd[0]), INVISIBLE.sub("", text))
        text = _SPECIAL_SPACES.sub(" ", unicodedata.normalize("NFC", text))
    elif "  " in text:
        text = _SPECIAL_SPACES.sub(" ", text)
    return _ACCENT_AS_APOSTROPHE.sub("'", text)


def is_in_capitals(text: str) -> bool:
    """Allows a few lowercase letters, as in McDONALD. An acronym in Chinese text is not enough."""
    if not (text.isupper() or text[1:8].isupper()):
        return False
    capitals = sum(map(str.isupper, text))
    return capitals >= max(_MIN_CAPITALS, _CAPITALS_PER_LOWERCASE * (sum(map(str.isalpha, text)) - capitals))


def truecase(text: str, usual_case: Callable[[str], str], starts_sentence: bool) -> str:
    text = _WORD.sub(lambda word: usual_case(word[0]), text.replace("İ", "I").lower())
    return _FIRST_LETTER.sub(lambda start: start[0].upper(), text) if starts_sentence else text


def truecased_phrases(
    text: str, usual_case: Callable[[str], str], is_common: Callable[[str], bool]
) -> Iterator[tuple[int, str]]:
    """Yield the offset and truecased form of each all-caps phrase, except for acronyms such as BBC TV."""
    for phrase in _PHRASE_IN_CAPITALS.finditer(text) if find_words_in_capitals(text) else ():
        starts_sentence = phrase.start() == 0 or text[phrase.start() - 1] in '"“„«'
        truecased = truecase(phrase[0], usual_case, starts_sentence)
        words = _WORD.findall(truecased)
        common = [word for word in words if not word.isupper() and is_common(usual_case(word.lower()))]
        is_ordinary = 2 * len(common) >= len(words) and len("".join(common)) >= _MIN_COMMON_LETTERS
        if is_ordinary and len(truecased) == len(phrase[0]):
            yield phrase.start(), truecased


def uppercase(text: str, prefix: str) -> str:
    """Uppercase the text, except for a prefix that it starts with."""
    return prefix + text[len(prefix) :].upper() if text.startswith(prefix) else text.upper()


def clean_output(text: str) -> str:
    """Remove control characters, and the U+FFFD that an incomplete byte sequence decodes to."""
    if text.isprintable() and "\ufffd" not in text:
        return text
    cleaned = _CONTROLS.sub(" ", text.replace("\ufffd", ""))
    return text if cleaned == text else cleaned.strip()
