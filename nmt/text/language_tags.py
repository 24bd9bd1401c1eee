"""Source tags that name a direction: <2de>, >>deu<<, __de__, or T5's "translate English to German:"."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

from nmt.errors import UserError
from nmt.text.languages import Language, find_language, language_code, match_language, parse_language

_TAG = re.compile(r"[Tt]ranslate (?P<source>[\w ]+?) to (?P<target>[\w ]+):|>>[\w-]+<<|<2[\w-]+>|__[\w-]+__")
_STYLES = {">": ">>{}<< ", "_": "__{}__ ", "<": "<2{}> "}  # by their first character


class LanguageTag(NamedTuple):
    text: str  # as it is prepended, with its space
    source: str | None  # only T5's prefixes name it
    target: str

    def fits(self, source_lang: str | None) -> bool:
        return not (source_lang and self.source) or bool(match_language(source_lang, (self.source,)))


def language_tag(prefix: str) -> LanguageTag | None:
    """The language tag that a prefix starts with, such as "<2de> " in "<2de> <bt> "."""
    if not (found := _TAG.match(prefix.lstrip())):
        return None
    if not found["target"]:
        return LanguageTag(f"{found[0]} ", None, language_code(found[0]))
    source, target = (str(parse_language(found[key]) or found[key]) for key in ("source", "target"))
    return LanguageTag(f"{found[0]} ", source, target)


def language_tags(prefixes: Iterable[str]) -> list[LanguageTag]:
    return sorted({*filter(None, map(language_tag, prefixes))}, key=lambda tag: (tag.target, tag.text))


def match_tag(tags: Sequence[LanguageTag], source_lang: str | None, target_lang: str) -> LanguageTag | None:
    fitting = [tag for tag in tags if tag.fits(source_lang)]
    target = match_language(target_lang, tuple(tag.target for tag in fitting))
    found = [tag for tag in fitting if tag.target == target]
    if not source_lang and len({tag.source for tag in found}) > 1:
        raise UserError(f"this model translates several languages into {target}; give source_lang too")
    return next(iter(found), None)


def find_tag(tags: Sequence[LanguageTag], source_lang: str | None, target_lang: str) -> LanguageTag:
    """Like `match_tag`, but raise an error that lists the nearest languages."""
    if not (fitting := [tag for tag in tags if tag.fits(source_lang)]):
        find_language("source_lang", source_lang or "", tuple(dict.fromkeys(tag.source or "" for tag in tags)))
    target = find_language("target_lang", target_lang, tuple(dict.fromkeys(tag.target for tag in fitting)))
    return cast(LanguageTag, match_tag(fitting, source_lang, target))


def new_tag(tags: Sequence[LanguageTag], source: Language | None, target: Language) -> str | None:
    """A tag in the style of the model's others. None if that style needs a source language, and another one."""
    if not (tags and tags[0].source):
        return _STYLES[tags[0].text[0] if tags else "<"].format(target)
    return f"translate {source.full_name} to {target.full_name}: " if source and source != target else None
