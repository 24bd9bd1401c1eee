"""Protected spans: text that must come out as it went in. The model sees a placeholder, which it copies."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

import regex

from nmt.errors import UserError
from nmt.text.alphabet import Coverage
from nmt.text.words import is_inside_a_word

# Models often copy rare words and numbers correctly, so those are first tried unmasked. An amount is a number that
# is masked on the retry.
Kind = Literal["address", "word", "amount", "markup", "emoji", "rare", "number"]
_KINDS = get_args(Kind)  # when two spans merge, the earlier kind wins


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind

    @property
    def is_verbatim(self) -> bool:
        """Whether it is first tried unmasked, and the output checked for a copy."""
        return self.kind in ("number", "rare")

    @property
    def is_word_like(self) -> bool:
        """Whether it is part of the grammar of its sentence, unlike a tag or an emoji."""
        return self.kind not in ("markup", "emoji")


# Every repeat is possessive or bounded, or has a lookbehind that stops it from starting again, so a search is linear.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_ALPHANUMERIC = rf"[\w--[{_UNSPACED}]]"
_URL_PART = (
    rf"[{_ALPHANUMERIC}/#=&%+@$|^~\-]++|(?<=[/=#_])[{_UNSPACED}]++"
    r"|\([^\s()]{0,200}+\)|\[[^\s\[\]]{0,200}+\]|\{[^\s{}]{0,200}+\}"
)
_URL_TAIL = rf"(?:[.,;:!?'*\\\p{{Cf}}]{{0,5}}+(?:{_URL_PART}))"  # punctuation at its end belongs to the sentence
_NAME = rf"(?:\.?[{_ALPHANUMERIC}\-%]++)++"  # of a file or a folder
_PRINTF = (
    r"%(?:\(\w{1,80}+\)|\d\d?\$)?[-+#0']{0,3}+(?:\d{1,3}|\*)?(?:\.(?:\d{1,3}|\*))?(?:(?:hh|ll|[hlLjzt])(?=[diouxXfg]))?"
)
# These distinguish a host or file name from two words with no space after the full stop.
_SUFFIXES = (
    "com|org|net|edu|gov|info|io|dev|app|ai|co|eu|uk|de|fr|ch|nl|pl|ru|cn|jp|ca|au|br|"
    "txt|md|pdf|docx?|xlsx?|csv|tsv|json|xml|html?|ya?ml|toml|ini|cfg|conf|log|py|js|css|sh|exe|zip|gz|png|jpe?g|gif|svg"
)
_ATTRIBUTE = r"""[\w:@.\-]++(?:\s?=\s?(?:"[^"]{0,2000}+"|'[^']{0,2000}+'|[^\s<>"']++))?"""
_EMOJI = (
    r"(?:[\p{Extended_Pictographic}--[©®™]]|[©®™](?=\ufe0f)|\p{Emoji_Modifier})[\ufe0e\ufe0f\U000e0020-\U000e007f]*+"
)
_PATTERNS = {
    "address": (
        rf"(?<![a-zA-Z0-9])(?i:[a-z][a-z0-9+]{{1,15}}+://|www\.|mailto:){_URL_TAIL}++",
        rf"(?<![{_ALPHANUMERIC}.+%\-])[{_ALPHANUMERIC}.+%\-]++(?:'[\w.+\-]{{1,60}}+)?@(?:[{_ALPHANUMERIC}\-]++\.){{1,9}}{_ALPHANUMERIC}++"
        rf"(?:(?=:[\w\-]++/){_URL_TAIL}++)?",
        r"<(?:[a-z]{2,16}+://|[\w.+\-]{1,64}+@)[^\s<>]++>",
        # A path from a root. On Windows, a folder's name often has spaces.
        rf"(?<!\w)(?:[A-Za-z]:|\\\\?{_NAME}(?<!\\[nrt]\w*))(?:\\++{_NAME}(?:(?: [A-Z(][\w)]*+){{1,3}}+(?=\\\w))?)++\\?",
        rf"""(?<![^\s("'“‘])(?:[A-Z]:|~|\.\.?|/[\w.\-]++)(?:[/\\]{_NAME})++/?""",
        # A host or a file, with or without a path.
        rf"(?<![{_ALPHANUMERIC}.\-/%])(?!%)/?(?:{_NAME}/){{0,20}}(?:[{_ALPHANUMERIC}\-]{{1,63}}+\.){{1,5}}"
        rf"(?:{_SUFFIXES}|[a-z]{{2,6}}+(?=/\w))(?!{_ALPHANUMERIC})(?:\.[a-z]++)*+(?:(?=[/?#:]){_URL_TAIL}++)?",
    ),
    "word": (
        r"(?<![a-zA-Z`])(?:`[^`]++(?<!\s)`|(?P<ticks>```?+)(?:[^`]++|`(?!`))++(?<!\s)(?P=ticks))(?![a-zA-Z`])",
        r"(?<![a-zA-Z`])`[^`\s]++`(?!`)|<(?P<element>code|kbd|samp|tt|var)\b[^<>]*+>[^<]*+</(?P=element)>|<%[^<>]*+>",
        r"[$#%]?\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}",
        r"%%|%[A-Z_]{2,40}+%|%[a-zA-Z_]{3,40}+%(?![a-zA-Z])|%<\w{1,20}+>",
        rf"(?<!\d){_PRINTF}[a-zA-Z@]|{_PRINTF}[a-zA-Z](?![a-zA-Z])|(?<!\d)%L?\d\d?",
        r"(?<![a-zA-Z])\$(?:[a-zA-Z_][a-zA-Z0-9_]*+|\(\w++\))",
        # A command-line flag, as opposed to a dash before a function word.
        r"(?<![\w\-])--(?!(?:an?d?|but|or|the|that|which|however)\s)[a-z][a-z0-9]*+(?:-[a-z0-9]++)*+(?![\w\-])",
        r"&(?!apos;|quot;|nbsp;)(?:[a-zA-Z]{2,8}+|#x?[0-9a-fA-F]{1,6}+);",
    ),
    "markup": (
        r"<(?P<program>script|style)\b(?:[^<]++|<(?!/?(?:script|style)\b))*+</(?P=program)>",
        rf"</?(?:[a-zA-Z][\w:.\-]*+(?:\s++{_ATTRIBUTE}){{0,50}}+|\d++)\s*+/?>|<(?:!--|![A-Z]|\?)[^<>]*+>",
        r"&nbsp;|(?<=\S)&quot;|&quot;(?=\S)",  # Moses's tokenizer writes &quot; and &apos; in any text, after a space
        r"""(?<=[.,;:!?"”)\]])\[\d{1,3}\]""",  # a footnote's mark
        r'\\[nrt"]|\x1b\[[0-9;]*+m',  # an escape, or a terminal's color
    ),
    "emoji": (rf"(?:\p{{Regional_Indicator}}|[#*0-9]\ufe0f?\u20e3|{_EMOJI}(?:\u200d(?={_EMOJI}))?)++",),
}
_SPAN = regex.compile("|".join(f"(?P<{kind}>{'|'.join(some)})" for kind, some in _PATTERNS.items()), regex.V1)
# A prefilter that every span matches. It starts with one character class, which makes it fifty times faster.
_SPAN_PREFILTER = re.compile(
    r"[\x1b`<%{$@\\/&.:\-\[\u203c-\u3299\ufe0f\U0001f000-\U0001faff]"
    r"""(?:(?<![%$/&.:\-\[])|(?<=\[)\d|(?<=[%$])[^\s\d]|(?<=%)\d|(?<=[\s("'“‘~.:]/)|(?<=^/)|(?<=&)#?\w{1,8};|(?<=-)-|"""
    r"(?<=\.)[a-z]{2}|(?<=(?i:www)\.)|(?<=(?i:mailto):))"
)
_NUMBER = re.compile(r"\d(?:\d{0,2}(?: \d{3}(?!\d))+|\d*)(?:[.,'’]\d+)*")
_FOUR_DIGITS = re.compile(r"[0-9](?:[.,'’ ]?[0-9]){3}")
_TIME_OF_DAY = re.compile(r"\d\d\.\d\d ?[ap]\.?m\b")  # another language may count the hours to 24
WRITTEN_NUMBER = re.compile(r"\d+(?:[.,'’\xa0\u202f]\d+| \d{3}(?!\d))*")  # in the format of any language
_MIN_DIGITS = 4
TAG = re.compile(r"<(/?)([\w:.-]+)")  # whether it closes, and its name
_BETWEEN_NEIGHBORS = re.compile(r"[-./:=_|+#@]{0,3}")
PLACEHOLDER = re.compile(r"(?:X(?<![A-Za-z].)|x(?<!\w.))\d+")  # or text that could be taken for one


def placeholder(number: int) -> str:
    """Placeholders are numbered from 1 in each sentence, from left to right."""
    return f"X{number}"


def compile_user_pattern(pattern: str) -> regex.Pattern[str] | None:
    try:
        return regex.compile(pattern) if pattern else None
    except regex.error as error:
        raise UserError(f"protect={pattern} is not a regular expression: {error}") from None


def find_spans(line: str, user_pattern: regex.Pattern[str] | None = None) -> list[Span]:
    """Find the spans that are protected for every model, in order."""
    spans = []
    if _SPAN_PREFILTER.search(line):
        spans = [Span(*match.span(), match.lastgroup) for match in _SPAN.finditer(line)]  # type: ignore[arg-type]
    if user_pattern:
        matches = (match for match in user_pattern.finditer(line) if match[0].strip())
        return merge_spans([*spans, *(Span(*match.span(), "word") for match in matches)])
    return spans


def find_numbers(text: str) -> Iterator[Span]:
    """Find the numbers of four or more digits."""
    for number in _NUMBER.finditer(text) if _FOUR_DIGITS.search(text) else ():
        if len(digits_of(number[0])) >= _MIN_DIGITS and not _TIME_OF_DAY.match(text, number.start()):
            yield Span(*number.span(), "number")


def keeps_numbers(source: str, output: str) -> bool:
    if not _FOUR_DIGITS.search(source):
        return True
    numbers = list(find_numbers(source))
    return len(find_copies(source, numbers, output)) == len(numbers)


def find_copies(source: str, spans: Iterable[Span], output: str) -> dict[Span, tuple[int, int]]:
    """Find each number or rare word in the output. One that is repeated needs as many copies."""
    positions = {}
    searches: dict[str, Iterator[tuple[int, int]]] = {}
    for span in (span for span in spans if span.is_verbatim):
        text = source[span.start : span.end]
        key, search = (digits_of(text), _find_number) if span.kind == "number" else (text, _find_word)
        if position := next(searches.setdefault(key, search(key, output)), None):
            positions[span] = position
    return positions


def _find_number(digits: str, output: str) -> Iterator[tuple[int, int]]:
    """Ignores digit separators."""
    for written in WRITTEN_NUMBER.finditer(output):
        if digits_of(written[0]) == digits or digits in map(digits_of, written[0].split()):
            yield written.span()


def _find_word(word: str, output: str) -> Iterator[tuple[int, int]]:
    """Ignores case."""
    return (match.span() for match in re.finditer(re.escape(word), output, re.IGNORECASE))


def digits_of(number: str) -> str:
    return number if number.isdecimal() else "".join(filter(str.isdecimal, number))


def words_around(text: str, uncovered: Iterable[tuple[int, Coverage]]) -> Iterator[Span]:
    """Yield the word around each uncovered character. A symbol extends only over adjacent digits, as in ₹300."""
    end = 0
    for at, coverage in uncovered:
        kind: Kind = "word" if coverage == "lost" else "rare"
        if at < end:
            if kind == "word":  # which overrules an earlier rare character
                yield Span(at, at + 1, kind)
            continue
        belongs = is_inside_a_word if is_inside_a_word(text[at]) or text[at] == "\ufffd" else str.isdecimal
        start, earliest, end = at, end, at + 1
        while start > earliest and belongs(text[start - 1]):
            start -= 1
        while end < len(text) and belongs(text[end]):
            end += 1
        yield Span(start, end, kind)


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Sort the spans, and merge those that overlap."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda one: (one.start, -one.end)):
        if not result or span.start >= (last := result[-1]).end:
            result.append(span)
        else:
            result[-1] = _union(last, span)
    return result


def join_spans(text: str, spans: Iterable[Span]) -> list[Span]:
    """Join adjacent spans such as %d/%d, so that the model has fewer placeholders to copy."""
    result: list[Span] = []
    for span in merge_spans(spans):
        if result and (last := result[-1]).kind != "number" != span.kind and last.is_verbatim == span.is_verbatim:
            between = text[last.end : span.start]
            if _BETWEEN_NEIGHBORS.fullmatch(between) or (between == " " and last.is_word_like == span.is_word_like):
                span = _union(result.pop(), span)
        result.append(span)
    return result


def _union(first: Span, second: Span) -> Span:
    return Span(first.start, max(first.end, second.end), min(first.kind, second.kind, key=_KINDS.index))
