"""Sentence splitting. sentencex knows each language's abbreviations, and the rules here mend what it gets wrong."""

import re
from collections.abc import Iterator
from itertools import accumulate

import regex
import sentencex

Range = tuple[int, int]  # a start and an end, in characters

_STOPS = ".!?…؟۔।॥։።။។"
_WIDE_STOPS = "。！？｡"  # no space follows these
_END = regex.compile(
    rf"(?<![{_STOPS}{_WIDE_STOPS}])(?:"
    rf"""(?P<stop>[{_STOPS}]++)(?P<closers>["'”“’‘»«›‹)\]*_]*+(?:\s[»”)\]]++(?=\s))?)(?:\s++|(?=\p{{Han}}))"""
    rf"|(?P<stop>[{_WIDE_STOPS}]++)(?P<closers>[”’」』）》]*+)\s*+)(?=\S)"
)
# sentencex never splits inside these, and pairs them wrongly where a quotation began in an earlier line.
_QUOTES = re.compile(r"""["“”„‟«»‹›‚()\[\]{}<>「」『』（）《》*_`]|(?<!\w)['‘’]|['‘’](?!\w)""")
# A title or an aside, in the middle of a sentence that goes on after it.
_SHORT_QUOTATION = regex.compile(r"""(?<=[\w,] )["“„«(\[][^"”“»)\].]{1,60}+["”“»)\]](?=[.,;]| \p{Ll})""")
_WEAK_START = regex.compile(rf"(?<=[{_STOPS}]\s{{1,4}})[\p{{Ll}}\d]")

# Each of these matches at a stop, and most look behind it.
_ABBREVIATION = regex.compile(
    r"(?<=\b(?i:mrs?|ms|mx|dr|prof|mme|cllr|ft|vol|approx|incl|excl|inkl|zzgl|bspw|bzw|abs))\."
    r"|(?<=(?:^|[.!?] )M)\."
    r"|(?<=\b[ap]\.m)\. (?:\p{Lu}{1,3}T|UTC|Eastern|Pacific|Central|\p{Lu}\p{Ll}{2,5}day)\b"
)
_ENGLISH_WORD = regex.compile(r"(?<=\s(?:me|no|may|miss|art|ill|fed|arc|ore|ref|ok|OK))\.\W{1,4}\p{Lu}")
_GERMAN_ORDINAL = regex.compile(
    r"(?<=\b(?i:(?<!\bI )am|im|[vz]om|zu[mr]|beim|d(?:e[mnrs]|ie|as)|(?:[ms]?ein|ihr|jed|unser)(?:e[mnrs]?)?)"
    r"\s\d{1,3})\."
    r"|(?<=\b\d\d?)\.\s(?:Januar|Februar|März|Mai|Juni|Juli|Oktober|Dezember)\b"
)
_SPEAKER = regex.compile(r"""[!?]['"”’]{1,2} (?:\p{Lu}[\w.]{1,20} ){1,3}(?:said|says|asks|\w{2,12}ed)[.,]""")
_LONG_WORD = regex.compile(r"(?<=\p{L}{5}|\s)[.?!](?!\.)")
_ANY_WORD = regex.compile(r"(?<=\p{L}{2}|\s)[.?!]+(?<!\.\.)\s")
_LETTER = re.compile(r"[^\W\d_]")


def split_sentences(line: str, language: str | None = None) -> list[str]:
    """Without the white space around them. `language` is a code such as de or pt-BR, and English by default."""
    return [line[start:end] for start, end in sentence_ranges(line, language)]


def sentence_ranges(line: str, language: str | None = None) -> list[Range]:
    ranges, start = [], len(line) - len(line.lstrip())
    for end in _sentence_ends(line, language and re.split("[-_]", language.lower())[0]):
        if _LETTER.search(line, max(start, end.start() - 200), end.start()):  # else it numbers an item of a list
            ranges.append((start, end.end("closers")))
            start = end.end()
    return [*ranges, (start, stop)] if start < (stop := len(line.rstrip())) else ranges


def _sentence_ends(line: str, language: str | None) -> Iterator[regex.Match[str]]:
    if not (ends := list(_END.finditer(line))):
        return
    # Some languages' rules never split before a small letter or a digit, so sentencex is shown a capital there.
    stops = _stops(_WEAK_START.sub("Z", _QUOTES.sub(" ", line)), language or "en")
    quoted = {at for quotation in _SHORT_QUOTATION.finditer(line) for at in range(*quotation.span())}
    word_before_a_weak_start = _ANY_WORD if line.lstrip()[0].islower() else _LONG_WORD
    for end in ends:
        at, following = end.start(), line[end.end()]
        if at in quoted or _ABBREVIATION.match(line, at) or _SPEAKER.match(line, at):
            continue
        if language in (None, "de") and _GERMAN_ORDINAL.match(line, at):
            continue
        if following.islower() and (end["closers"] or not word_before_a_weak_start.match(line, at)):
            continue
        if following.isdigit() and not (end["closers"] or _ANY_WORD.match(line, at)):
            continue
        if end.end("stop") in stops or (language in (None, "en") and _ENGLISH_WORD.match(line, at)):
            yield end


def _stops(text: str, language: str) -> set[int]:
    """The offset after each sentence's last character."""
    sentences = sentencex.segment(language, text)
    ends = accumulate(map(len, sentences))
    return {end - len(one) + len(one.rstrip()) for one, end in zip(sentences, ends, strict=True)}
