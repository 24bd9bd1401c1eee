"""Language codes: matching a user's de, deu or German to a model's deu_Latn, de_DE or __de__, with CLDR's data."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from babel.core import Locale, get_global
from rapidfuzz.distance import OSA, Prefix

from nmt.errors import UserError

_CODE = re.compile(r"([a-z]{2,3})(?:_([a-z]{4}))?(?:_([a-z]{2}|\d{3}))?(?:_\w+)?", re.ASCII)
_TOKEN = re.compile(r">>(.+)<<|<2(.+)>|__(.+)__")
# Models use these for the standard form of a language, and CLDR keeps them apart.
_ALIASES = {"nb": "no", "nob": "no", "ns": "nso", "pbt": "ps", "quy": "qu", "fuv": "ff"}
_SCRIPT_ALIASES = {"Hang": "Kore"}
_MAX_LISTED = 5


class Language(NamedTuple):
    """The subtags of BCP 47. Those that a code leaves out are empty."""

    language: str
    script: str = ""
    region: str = ""

    def __str__(self) -> str:
        return "_".join(filter(None, self))

    @property
    def name(self) -> str | None:
        """In English."""
        return _names().get(self.language)

    @property
    def full_name(self) -> str:
        """Words that `parse_language` reads back, such as Brazilian Portuguese, or else the code."""
        name = _names().get(str(self), "")
        return name if re.fullmatch(r"[\w ]+", name) and parse_language(name) == self else str(self)

    @property
    def exists(self) -> bool:
        return self.language in get_global("likely_subtags") or self.name is not None

    def likely(self) -> "Language":
        """With the usual script and region, such as Hant for zh_TW."""
        table, (language, script, region) = get_global("likely_subtags"), self
        keys = (f"{language}_{region}", f"{language}_{script}", language)
        _, usual_script, usual_region = next((table[key] for key in keys if key in table), "__").split("_")
        return Language(language, script or usual_script, region or usual_region)


def language_code(token: str) -> str:
    """The code in a tag or language token, such as de in __de__."""
    found = _TOKEN.fullmatch(token := token.strip())
    return found[found.lastindex or 0] if found else token


@lru_cache(maxsize=4096)
def parse_language(text: str) -> Language | None:
    """Read a code, a tag or an English name, in any case. The language gets its shortest code."""
    key = _key(text)
    if not (found := _CODE.fullmatch(key) or _CODE.fullmatch(_codes().get(key, "").lower())):
        return None
    language, script, region = found[1], (found[2] or "").title(), (found[3] or "").upper().replace("XX", "")
    language, *implied = _ALIASES.get(language, get_global("language_aliases").get(language, language)).split("_")
    script, region = (
        part or "".join(one for one in implied if len(one) == n) for part, n in ((script, 4), (region, 2))
    )
    return Language(language, _SCRIPT_ALIASES.get(script, script), region)


def check_language(key: str, text: str | None) -> None:
    if text is not None and not (parse_language(text) or _TOKEN.fullmatch(text.strip())):
        raise UserError(f"{key} must be a language code, such as de or pt-BR, not {text!r}{_suggest_any(text)}")


def real_language(key: str, text: str) -> Language:
    if not ((language := parse_language(text)) and language.exists):
        raise UserError(f"{key}={text} is no known language{_suggest_any(text)}")
    return language


def shared_language(codes: Sequence[str | None]) -> str | None:
    """The first code, if all name the same language."""
    languages = {code and (parse_language(code) or code) for code in codes}
    return codes[0] if len(languages) == 1 else None


def describe_language(text: str) -> str:
    name = language.name if (language := parse_language(text)) else None
    return f"{language_code(text)} ({name})" if name else language_code(text)


def base_language(text: str | None) -> str | None:
    """The code that the rules for a language's text go by, such as pt for por_Latn."""
    return language.language if text and (language := parse_language(text)) else None


@lru_cache(maxsize=1024)
def match_language(text: str, known: tuple[str, ...]) -> str | None:
    """Find the language among a model's codes or tokens. Another region will do, but not another script."""
    if exact := [one for one in known if _key(one) == _key(text)]:
        return exact[0]
    if not (wanted := parse_language(text)):
        return None
    likely = wanted.likely()
    needs_script = bool(wanted.script) or likely.script != Language(wanted.language).likely().script
    ranks = {}
    for one in known:
        if (offered := parse_language(one)) and offered.language == wanted.language:
            is_same_script = offered.likely().script == likely.script
            if is_same_script or not needs_script:
                regions = offered.region == wanted.region, not offered.region, offered.region == likely.region
                ranks[one] = (is_same_script, *regions, bool(offered.script), Prefix.similarity(_key(one), _key(text)))
    return max(ranks, key=ranks.__getitem__, default=None)


def find_language(key: str, text: str, known: tuple[str, ...]) -> str:
    """Like `match_language`, but raise an error that lists the nearest languages. `key` names the option."""
    if found := match_language(text, known):
        return found
    lead = "it has" if len(known) <= _MAX_LISTED else f"the nearest of its {len(known)} are"
    raise UserError(f"this model has no {key}={text}; {lead} {_describe(_nearest(text, known))}")


def _nearest(text: str, known: tuple[str, ...]) -> list[str]:
    def spellings(one: str) -> set[str]:
        language = parse_language(one)
        others = (language.language, (language.name or "").lower()) if language else ()
        return {_key(one), _key(one).partition("_")[0], *filter(None, others)}

    def distance(one: str) -> tuple[float, int]:
        pairs = [(ours, theirs) for ours in typed for theirs in spellings(one)]
        if any(len(theirs) > 3 and theirs.startswith(ours) for ours, theirs in pairs):  # ge for German
            return 0.0, 0
        return min((OSA.normalized_distance(*pair), -Prefix.similarity(*pair)) for pair in pairs)

    in_country = get_global("likely_subtags").get(f"und_{text.upper()}", "")  # such as zh for cn
    typed = spellings(text) | {*filter(None, in_country.split("_")[:1])}
    return sorted(known, key=distance)[:_MAX_LISTED]


def _suggest_any(text: str) -> str:
    return f"; the nearest are {_describe(_nearest(text, tuple(code for code in _names() if '_' not in code)))}"


def _describe(known: list[str]) -> str:
    return ", ".join(map(describe_language, known))


def _key(text: str) -> str:
    """A locale's encoding, as in de_DE.UTF-8, is left out."""
    return language_code(text).lower().replace("-", "_").partition(".")[0]


@cache
def _names() -> dict[str, str]:
    return dict(Locale("en").languages)


@cache
def _codes() -> dict[str, str]:
    return {_key(name): code for code, name in _names().items()} | {"farsi": "fa", "mandarin": "zh"}
