"""Sentence splitting. sentencex knows each language's abbreviations, and the rules here fix what it gets wrong."""

import re
from collections.abc import Iterator
from itertools import pairwise

import regex
import sentencex

Range = tuple[int, int]  # a start and an end, in characters

_STOPS = ".!?…؟۔।॥։።။។"
_WIDE_STOPS = "。！？｡"  # no space follows these
_END = regex.compile(
    rf"(?<![{_STOPS}{_WIDE_STOPS}])(?:"
    rf"""(?P<stop>[{_STOPS}]++)(?P<closers>["'”“’‘»«›‹)\]*_]*+(?:\s[»”)\]]++(?=\s))?)"""
    r"(?:[\s\x1c-\x1f]++|(?=\p{Han}))"
    rf"|(?P<stop>[{_WIDE_STOPS}]++)(?P<closers>[”’」』）》]*+)\s*+)(?=\S)"
)
# sentencex never splits inside these, and pairs them wrongly where a quotation began in an earlier line.
_QUOTES = re.compile(r"""["“”„‟«»‹›‚()\[\]{}<>「」『』（）《》*_`]|(?<!\w)['‘’]|['‘’](?!\w)""")
# A title or an aside, in the middle of a sentence that goes on after it.
_SHORT_QUOTATION = regex.compile(r"""(?<=[\w,] )["“„«(\[][^"”“»)\].]{1,60}+["”“»)\]](?=[.,;]| \p{Ll})""")
_WEAK_START = regex.compile(rf"(?<=[{_STOPS}]\s{{1,4}})[\p{{Ll}}\d]")

# Each of these matches at a sentence terminator, and most look behind it.
_ABBREVIATION = regex.compile(
    r"(?<=\b(?i:mrs?|ms|mx|dr|prof|mme|cllr|ft|vol|eq|approx|incl|excl|inkl|zzgl|bspw|bzw|abs))\."
    r"|(?<=(?:^|[.!?»] )M)\."
    r"|(?<=\b[ap]\.m)\. (?:\p{Lu}{1,3}T|UTC|Eastern|Pacific|Central|\p{Lu}\p{Ll}{2,5}day)\b"
)
_ENGLISH_END = regex.compile(r"(?<=\s(?:me|no|may|miss|art|ill|fed|arc|ore|ref|ok|OK|\d\d?))\.\W{1,4}\p{Lu}")
_GERMAN_ORDINAL = regex.compile(
    r"(?<=\b(?i:(?<!\bI )am|im|[vz]om|zu[mr]|beim|d(?:e[mnrs]|ie|as)|(?:[ms]?ein|ihr|jed|unser)(?:e[mnrs]?)?)"
    r"\s\d{1,3})\."
    r"|(?<=\b\d\d?)\.\s(?:Januar|Februar|März|Mai|Juni|Juli|Oktober|Dezember)\b"
)
_SPEAKER = regex.compile(r"""[!?]['"”’]{1,2} (?:\p{Lu}[\w.]{1,20} ){1,3}(?:said|says|asks|\w{2,12}ed)[.,]""")
_LONG_WORD = regex.compile(r"(?<=\p{L}{5}|\s)[.?!](?!\.)")
_PRONOUNS = "I|[Ww]e|[Yy]ou|[Ss]?[Hh]e|[Ii]t|[Tt]hey"
_LOWERCASE_START = regex.compile(rf"\.\s++(?:(?:i|{_PRONOUNS})\b(?!\.\w)|\p{{Ll}}++\p{{Lu}})")  # or a name such as eBay
_ANY_WORD = regex.compile(r"(?<=\p{L}{2}|\d{4}|\s)[.?!]+(?<!\.\.)\s")
# English gives these words a capital only at the start of a sentence, or else in a title or as a label.
find_run_on = re.compile(r"[ATF](?<=[a-z]{3} .)(?:(?<=A)n?|(?<=T)(?:he|here|wo|hree)|(?<=F)(?:our|ive)) [a-z]").search
_TITLE_OR_LABEL = regex.compile(
    r"(?<=\p{Lu}\p{Ll}{1,30} )|(?<=\b(?:the|and|for|with|from|her|his|its|our|their|your|between|than|about|"
    r"called|named|(?:en)?titled|book|film|song|album|show|series|vitamin|hepatitis|influenza|plan|type|class|group|"
    r"grade|point|option|choice|letter|exhibit|section|part|figure|appendix|model|team|level|category|straight) )"
    r"|A (?:and|or|to|in|on|of|at|as|by|for|from|with|is|are|was|were|has|have|had|will|can|the|a)\b"
)
# Not before any capital, as that would split names such as fmt.Println in two.
_STOP_WITHOUT_A_SPACE = re.compile(
    r"[.!?](?<=[a-z]{2}.)(?=[A-Z])(?=(?<!\.)[A-Z][a-z]*\b|"
    rf"(?:{_PRONOUNS}|An?|The(?:re|n|se)?|This|That|Two|Three|But|And|So|If|In|My|Our|His|Her|Wh[a-z]+|How)[ ,'’])"
)
_MIN_RUN_ON_WORDS = 4  # on each side
_BLOCK, _CONTEXT = 2000, 100  # characters
_LETTER = re.compile(r"[^\W\d_]")


def split_sentences(line: str, language: str | None = None) -> list[str]:
    """Split a line into stripped sentences. `language` is a code such as de or pt-BR, and English by default."""
    return [line[start:end] for start, end in sentence_ranges(line, language)]


def sentence_ranges(line: str, language: str | None = None) -> list[Range]:
    ranges, start = [], len(line) - len(line.lstrip())
    for end in _sentence_ends(line, language and re.split("[-_]", language.lower())[0]):
        if _LETTER.search(line, max(start, end.start() - 200), end.start()):  # else it numbers an item of a list
            ranges.append((start, end.end("closers")))
            start = end.end()
    return [*ranges, (start, stop)] if start < (stop := len(line.rstrip())) else ranges


def run_on_ranges(line: str, whole: Range) -> Iterator[Range]:
    """Split English run-ons, where a full stop (as after a heading) or the space after one is missing."""
    boundaries = [stop.end() for stop in _STOP_WITHOUT_A_SPACE.finditer(line, *whole)]
    for start, end in pairwise([whole[0], *boundaries, whole[1]]):
        yield from _at_missing_stops(line, start, end)


def _at_missing_stops(line: str, start: int, end: int) -> Iterator[Range]:
    at = start
    while found := find_run_on(line, at, end):
        boundary, at = found.span()
        words_before = line.count(" ", max(start, boundary - 200), boundary)
        words_after = line.count(" ", boundary, min(boundary + 200, end)) + 1
        if min(words_before, words_after) >= _MIN_RUN_ON_WORDS and not _TITLE_OR_LABEL.match(line, boundary):
            yield start, boundary - 1
            start = boundary
    yield start, end


def _sentence_ends(line: str, language: str | None) -> Iterator[regex.Match[str]]:
    if not (ends := list(_END.finditer(line))):
        return
    # Some languages' rules never split before a lowercase letter or a digit, so sentencex is shown a capital there.
    stops = _stops(_WEAK_START.sub("Z", _QUOTES.sub(" ", line.replace("…", "."))), language or "en")
    quoted = {at for quotation in _SHORT_QUOTATION.finditer(line) for at in range(*quotation.span())}
    starts_lowercase = line.lstrip()[0].islower()
    for end in ends:
        at, following = end.start(), line[end.end()]
        if at in quoted or any(pattern.match(line, at) for pattern in (_ABBREVIATION, _GERMAN_ORDINAL, _SPEAKER)):
            continue
        if line[at] in _WIDE_STOPS:
            if not (end["closers"] and following in "とっ"):  # in Japanese, these end a quotation inside a sentence
                yield end
            continue
        word_before = _ANY_WORD if starts_lowercase or _LOWERCASE_START.match(line, at) else _LONG_WORD
        if following.islower() and (end["closers"] or not word_before.match(line, at)):
            continue
        if following.isdigit() and not (end["closers"] or _ANY_WORD.match(line, at)):
            continue
        if end.end("stop") in stops or (language in (None, "en") and _ENGLISH_END.match(line, at)):
            yield end


def _stops(text: str, language: str) -> set[int]:
    """The offset after each sentence's last character. sentencex can take quadratic time, so it gets blocks."""
    stops = set()
    for block in range(0, len(text), _BLOCK):
        end = max(block - _CONTEXT, 0)
        for sentence in sentencex.segment(language, text[end : block + _BLOCK + _CONTEXT]):
            stop, end = end + len(sentence.rstrip()), end + len(sentence)
            if block <= stop < block + _BLOCK:
                stops.add(stop)
    return stops
