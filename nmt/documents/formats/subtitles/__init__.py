"""SRT and WebVTT. The cues' texts are joined into one transcript, where a sentence may span lines and cues."""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from nmt.documents.formats.common import LETTER, find_pairs, line_ending, printable
from nmt.documents.formats.subtitles.cues import Cue, read_srt, read_vtt
from nmt.documents.units import Document, InlineCode, TextUnit, splice, to_markup

_MAX_PAUSE = 1.5  # seconds, inside a sentence
_MAX_SENTENCE, _MAX_UNPUNCTUATED = 300, 120  # characters
_CUE_END = "\0"
_EMPTY_CUE = "…"  # some players drop a cue that has no text

# These two patterns read a cue in which each tag is masked with \1, and each voice tag with \2.
_NOT_SPEECH = re.compile(
    r"(?:^|(?<=[.!?…\]) ]) )[\1\2 ]{0,200}+(?:(?<![\w,] )[-–—]++(?!\d)|>>+|(?:&gt;){2,}+)"  # another speaker
    r"|(?:^|(?<=[->;\]]))[\1\2 ]{0,200}+[A-Z][A-Z\d .'#]{1,30}+:(?!\d)"  # a speaker's name
    r"|(?<=[.!?…]) [-–—](?= ?[^\W\d])|[\[\]♪♫\2]|\n\s*\n"
    r"|(?:^[\1 ]*+|(?<=[-.!?] ))\((?P<label>[^()]*+)\)|\((?P<capitals>[A-Z][A-Z\s,'-]*+)\)(?=[\1 ]*+$)",
    re.MULTILINE,
)
_TEXT = re.compile(r"[^\s\1](?:[^\n]*[^\s\1])?")
_STOP = r"[.!?…。！？؟।][\"'”’»«)」]{0,3}+"
_ENDS_SENTENCE = re.compile(rf"(?:(?<!\bMr|\bMs|\bDr|\bSt)(?<!\bMrs)(?<!\bProf)(?<!\b[B-HJ-Z]){_STOP}|--|—)$")
_INNER_STOP = re.compile(rf"{_STOP}\s")
_VOICE = re.compile(r"<v[. ][^<>]*+>")
_STYLE = re.compile(r"<font[^<>]*+>|<c\.[^<>]*+>|\{\\an\d", re.IGNORECASE)  # these may tell speakers apart
_TAG_NAME = re.compile(r"<(/?)([a-zA-Z]++)(?!>.)")


class _Dialect(NamedTuple):
    tag: re.Pattern[str]
    unescape: Callable[[str], str]
    escape: Callable[[TextUnit, TextUnit], str]  # a translation as markup, given its source too


def _escape_srt(translation: TextUnit, source: TextUnit) -> str:
    """SRT has no escapes, so brackets become similar ones, unless they are the source's own and make no tag."""
    new, old = ("".join(part for part in unit if isinstance(part, str)) for unit in (translation, source))
    table: dict[int, int] = {}
    for brackets, similar in ("<>", "‹›"), ("{}", "()"):
        if brackets[0] in new and (brackets[0] not in old or _SRT.tag.search(new)):
            table |= str.maketrans(brackets, similar)
    return to_markup(translation, lambda text: text.translate(table))


_SRT = _Dialect(re.compile(r"</?[a-zA-Z][^<>\n]*+>|\{[^{}\n]*+\}"), str, _escape_srt)
_VTT = _Dialect(
    re.compile(r"<rt>[^<>\n]*+</rt>|</?\w[^<>\n]*+>|\{\\[^{}\n]*+\}"),
    html.unescape,
    lambda translation, _: to_markup(translation, lambda text: html.escape(text, quote=False).replace("{\\", "(\\")),
)


class _Phrase(NamedTuple):
    """The part of a line that one speaker says, or a sound label. Offsets are in the transcript."""

    start: int
    end: int
    text: str  # without tags
    cue: Cue
    voice: str
    style: list[str]
    follows_mark: bool  # such as a dialogue dash or a bracket


class _Tag(NamedTuple):
    end: int
    partner: int | None  # the start of the other tag of its pair


def parse_srt(text: str, target_lang: str | None) -> Document:
    return _parse(text, read_srt(text), _SRT)


def parse_vtt(text: str, target_lang: str | None) -> Document:
    return _parse(text, read_vtt(text), _VTT)


def _parse(text: str, cues: list[Cue], dialect: _Dialect) -> Document:
    sources = [re.sub(r"\r\n?", "\n", text[cue.start : cue.end]) for cue in cues]
    transcript, newline = _CUE_END.join(sources), line_ending(text)
    tags: dict[int, _Tag] = {}
    groups = _group(list(_phrases(cues, sources, dialect, tags)))
    groups = [group for group in groups if any(LETTER.search(phrase.text) for phrase in group)]
    units = [_unit(transcript, group, tags, dialect) for group in groups]

    def render(translations: Sequence[TextUnit]) -> str:
        changes = (
            (group[0].start, group[-1].end, dialect.escape(_close_at_breaks(printable(new)), old))
            for group, old, new in zip(groups, units, translations, strict=True)
            if new != old
        )
        outputs = zip(cues, sources, splice(transcript, changes).split(_CUE_END), strict=False)
        changed = ((cue, _tidy(new, dialect)) for cue, old, new in outputs if new != old)
        return splice(text, ((cue.start, cue.end, newline.join(lines)) for cue, lines in changed))

    return Document(units, render)


def _phrases(cues: list[Cue], sources: list[str], dialect: _Dialect, tags: dict[int, _Tag]) -> Iterator[_Phrase]:
    """Also fills `tags`. Tags around a whole phrase are left outside it, so that they stay in their line."""
    offset, voice, follows_mark = 0, "", False
    for cue, source in zip(cues, sources, strict=True):
        found = list(dialect.tag.finditer(source))
        partners = find_pairs(_kind_and_name(tag[0]) for tag in found)
        for index, tag in enumerate(found):
            partner = offset + found[partners[index]].start() if index in partners else None
            tags[offset + tag.start()] = _Tag(offset + tag.end(), partner)
        masked = dialect.tag.sub(lambda tag: ("\2" if _VOICE.match(tag[0]) else "\1") * len(tag[0]), source)
        position, style = 0, [""]
        for stretch, marks in _between_marks(masked):
            for words in _TEXT.finditer(masked, *stretch):
                start, end = _with_inner_tags(words, [*_tags_within(dialect, source, words)], tags, offset)
                voice = [voice, *_VOICE.findall(source, position, start)][-1]
                style = _STYLE.findall(source, position, start) or style
                plain = dialect.unescape(words[0].replace("\1", ""))
                yield _Phrase(offset + start, offset + end, plain, cue, voice, style, follows_mark)
                position, follows_mark = end, False
            follows_mark |= bool(marks.strip("\2"))
        offset += len(source) + len(_CUE_END)


def _kind_and_name(tag: str) -> tuple[str, str]:
    if not (found := _TAG_NAME.match(tag)) or (name := found[2].lower()) == "v":
        return "empty", ""
    return "close" if found[1] else "open", name


def _between_marks(masked: str) -> Iterator[tuple[tuple[int, int], str]]:
    """Yield each range of a cue that may hold text, and the mark that ends it."""
    position = 0
    for mark in _NOT_SPEECH.finditer(masked):
        yield (position, mark.start()), mark[0]
        if mark.lastgroup:
            yield mark.span(mark.lastgroup), ")"
        position = mark.end()
    yield (position, len(masked)), ""


def _tags_within(dialect: _Dialect, source: str, words: re.Match[str]) -> Iterator[int]:
    return (tag.start() for tag in dialect.tag.finditer(source, *words.span()))


def _with_inner_tags(words: re.Match[str], inner: list[int], tags: dict[int, _Tag], offset: int) -> tuple[int, int]:
    """Extend a range over the adjacent tags whose partners are in it, as in `<i>Titanic</i> sank`."""
    start, end = words.span()
    for partner in (tags[offset + at].partner for at in inner):
        if partner is not None:
            low, high = partner - offset, tags[partner].end - offset
            if start - 200 < low < start and not words.string[low:start].strip("\1 "):
                start = low
            elif end < high < end + 200 and not words.string[end:high].strip("\1 "):
                end = high
    return start, end


def _group(phrases: list[_Phrase]) -> list[list[_Phrase]]:
    """Join the phrases of each sentence."""
    is_punctuated = 10 * sum(bool(_ENDS_SENTENCE.search(phrase.text)) for phrase in phrases) >= len(phrases)
    limit = _MAX_SENTENCE if is_punctuated else _MAX_UNPUNCTUATED
    groups: list[list[_Phrase]] = []
    length = 0
    for phrase in phrases:
        last = groups[-1][-1] if groups else None
        is_full = last and length + len(phrase.text) > (2 * limit if phrase.cue is last.cue else limit)
        if not last or is_full or not _continues(last, phrase, is_punctuated):
            groups.append([])
            length = 0
        groups[-1].append(phrase)
        *finished, rest = _INNER_STOP.split(phrase.text)
        length = len(rest) + (0 if finished else length)
    return groups


def _continues(last: _Phrase, phrase: _Phrase, is_punctuated: bool) -> bool:
    if phrase.follows_mark or phrase.voice != last.voice:
        return False
    if phrase.cue is not last.cue:
        if phrase.cue.shown <= last.cue.shown or phrase.cue.shown - last.cue.hidden > _MAX_PAUSE:
            return False
        if not is_punctuated and phrase.text[:2].istitle() and phrase.text[1:2].islower():
            return False
    is_unfinished, is_lower = not _ENDS_SENTENCE.search(last.text), phrase.text.lstrip(".… ")[:1].islower()
    return (is_unfinished or is_lower) if phrase.style == last.style else (is_unfinished and is_lower)


def _unit(transcript: str, group: list[_Phrase], tags: dict[int, _Tag], dialect: _Dialect) -> TextUnit:
    found = [list(dialect.tag.finditer(transcript, phrase.start, phrase.end)) for phrase in group]
    inside = {tag.start() for some in found for tag in some}
    gaps = [InlineCode("break", transcript[one.end : other.start]) for one, other in pairwise(group)]
    unit: TextUnit = []
    for index, phrase in enumerate(group):
        position = phrase.start
        for tag in found[index]:
            partner = tags[tag.start()].partner
            unit.append(dialect.unescape(transcript[position : tag.start()]))
            if partner is None or partner not in inside:
                unit.append(InlineCode("empty", tag[0]))
            else:
                unit.append(InlineCode("open" if partner > tag.start() else "close", tag[0]))
            position = tag.end()
        unit += [dialect.unescape(transcript[position : phrase.end]), *gaps[index : index + 1]]
    return [part for part in unit if part]


def _close_at_breaks(unit: TextUnit) -> TextUnit:
    """A pair of tags follows its words, even into another cue. Each cue then needs a pair of its own."""
    result: TextUnit = []
    opened: list[InlineCode] = []
    for part in unit:
        if isinstance(part, InlineCode) and part.kind == "break" and part.markup.strip():
            closers = [InlineCode("close", f"</{_kind_and_name(code.markup)[1]}>") for code in reversed(opened)]
            result += [*closers, part, *opened]
            continue
        if isinstance(part, InlineCode) and part.kind == "open":
            opened.append(part)
        elif isinstance(part, InlineCode) and part.kind == "close":
            opened.pop()
        result.append(part)
    return result


def _tidy(cue: str, dialect: _Dialect) -> list[str]:
    """The lines of a translated cue, none of which is blank or could be read as a timing line."""
    lines, tags = [], ""
    for line in re.sub(r"(?<!-)-{2,}+>", "→", cue).split("\n"):
        if dialect.tag.sub("", line).strip():
            lines.append(tags + line.strip())
            tags = ""
        else:
            tags += line.strip()
    if not lines:
        return [re.sub(r"(?=</)|$", _EMPTY_CUE, tags, count=1)]
    return [*lines[:-1], lines[-1] + tags]
