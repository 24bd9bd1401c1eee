"""Language identification, by CLD2."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from nmt.io.pairs import Pair
from nmt.text.languages import base_language
from nmt.text.words import WORD_OR_MARK

try:
    import pycld2
except ImportError:  # it has no wheel for some platforms
    pycld2 = None

Languages = tuple[str | None, str | None]

_MIN_BYTES = 25  # of a text that counts in detecting a corpus's languages
_MIN_IDENTIFIED, _MIN_SHARE = 0.8, 0.4  # of those texts
_MIN_PERCENT, _MIN_OWN_WORDS = 25, 2  # of one text


def is_installed() -> bool:
    return pycld2 is not None


def can_identify(language: str | None) -> bool:
    return language in _codes()


def identify(text: str, hint: str | None = None, *, guesses: bool = False) -> str | None:
    """The language, if it is clear. `hint` favours one, and is the answer if much of the text is in it."""
    try:
        is_reliable, _, found = pycld2.detect(
            text, isPlainText=True, hintLanguage=_codes().get(hint), bestEffort=guesses
        )
    except pycld2.error:  # a control character
        return None
    if hint and any(_language(code) == hint and percent >= _MIN_PERCENT for _, code, percent, _ in found):
        return hint
    return _language(found[0][1]) if is_reliable else None


def is_other_language(text: str, language: str, other_side: str) -> bool:
    """Short texts, close languages, and the names and terms that both sides share all mislead CLD2, so ask thrice."""
    if identify(text) in (language, None) or identify(text, language) in (language, None):
        return False
    shared = set(WORD_OR_MARK.findall(other_side.lower()))
    own = [word for word in WORD_OR_MARK.findall(text) if word.isalpha() and word.lower() not in shared]
    return len(own) < _MIN_OWN_WORDS or identify(" ".join(own), guesses=True) != language


def detect_languages(sample: Sequence[Pair]) -> Languages:
    """The usual language of each side. None if a side is mixed, or is in a language that CLD2 does not know."""
    if not is_installed():
        return None, None
    long = [pair for pair in sample if min(len(text.encode()) for text in pair) >= _MIN_BYTES]
    # Copies may outnumber the translations. If they are nearly all that there is, the corpus is a corrector's.
    changed = [pair for pair in long if pair[0] != pair[1]]
    found = [(identify(one), identify(other)) for one, other in (changed if 10 * len(changed) > len(long) else long)]
    common = [pair for pair, count in Counter(found).most_common(2) if count >= _MIN_SHARE * len(found)]
    bilingual = [pair for pair in common if pair[0] != pair[1] and all(pair)]
    usual = next(iter(bilingual + [pair for pair, _ in Counter(found).most_common(1)]), (None, None))

    def is_clear(side: int) -> bool:
        counts = Counter(pair[side] for pair in found)
        return counts[None] <= (1 - _MIN_IDENTIFIED) * len(found) and counts[usual[side]] >= _MIN_SHARE * len(found)

    return usual[0] if is_clear(0) else None, usual[1] if is_clear(1) else None


@cache
def _language(code: str) -> str | None:
    """From CLD2's code to nmt's, such as he for iw."""
    return None if code == "un" else base_language(code)


@cache
def _codes() -> dict[str | None, str]:
    """From nmt's code to CLD2's, for the languages that it detects."""
    names = set(pycld2.DETECTED_LANGUAGES) if pycld2 else ()
    codes = sorted((code for name, code in pycld2.LANGUAGES if name in names), reverse=True) if pycld2 else ()
    return {language: code for code in codes if (language := _language(code))}
