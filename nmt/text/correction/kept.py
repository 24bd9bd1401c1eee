"""The parts of a line that a corrector leaves alone: names, numbers, quotations, code and a user's words."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate

import regex

from nmt.text.correction.edits import Edit
from nmt.text.correction.english import is_english
from nmt.text.normalization import is_in_capitals
from nmt.text.sentences import Range
from nmt.text.words import WORD_OR_MARK

# These match only letters that have case, or ASCII, since other scripts may have no spaces to end a match.
_CAPITALIZED = r"(?!I(?!\p{LC}))\p{Lu}[\p{LC}\p{M}]*+(?:['’-]\p{Lu}[\p{LC}\p{M}]*+)*+"
_NAME = regex.compile(rf"(?<![\p{{LC}}\p{{M}}]|\p{{L}}['’](?!\p{{Lu}}\p{{Ll}})){_CAPITALIZED}(?: {_CAPITALIZED})*+")
_STARTS_CLAUSE = regex.compile(r"""(?<=\p{Ll}{2}[.!?]|: |[.!?:] ?["“(]|^["“(*_]{1,3} ?)""")
_GERMAN = regex.compile(r"[äöüß]|\b(?i:d(?:e[mnrs]|ie|as)|und|ist|im|nicht|ein\w{0,2}|ich|wir|sie|zu[mr]?|sind|auf)\b")
_NUMBER = regex.compile(r"(?<![\p{LC}\d$€£])[$€£]?(?:\p{LC}++-?)?\d[\p{LC}\d]*+(?:[.,:/–-]\d[\p{LC}\d]*+)*+%?")
_CODE = regex.compile(
    r"(?a)(?<![!-~])(?=[!-~]*?(?:[^\W_]_[^\W_]|=|[a-z][A-Z]|\w\((?:\)|\w++[,)])|\w\[|::|->|[@#]\w))[!-~]++|[*_~|]++"
)
_STATEMENT = regex.compile(r" [=!<>+-]?= |\w\([^()]{0,200}+\)[;:]\s*+$|[{}];?\s*+$")
_DOUBLE_QUOTE = regex.compile(r'["“”„«»]')
_SINGLE_QUOTATION = regex.compile(
    r"(?<![\w'’])['‘](?!(?:s|d|m|ll|re|ve)\b)(?=\p{L})(?:[^'‘’]|(?<=\w)['’](?=\w)){1,300}+(?<=\S)['’](?!\w)"
)


class KeptText:
    def __init__(self, kinds: Collection[str], words: Iterable[str], language: str | None) -> None:
        self._kinds, self._language = kinds, language and language.lower()
        self._phrases: dict[int, set[tuple[str, ...]]] = defaultdict(set)  # by their number of tokens
        for tokens in filter(None, (WORD_OR_MARK.findall(_fold(word)) for word in words)):
            self._phrases[len(tokens)].add(tuple(tokens))

    def filter(self, line: str, sentences: Sequence[Range], edits: Sequence[Edit]) -> list[Edit]:
        """Return the edits that touch none of it. One may still add text next to a kept part."""
        ranges = sorted(self._find(line, sentences)) if edits else []
        starts, reach = [start for start, _ in ranges], [0, *accumulate((end for _, end in ranges), max)]
        edits = [edit for edit in edits if reach[bisect_left(starts, edit.end)] <= edit.start]
        if "numbers" in self._kinds:
            return [edit for edit in edits if not any(map(str.isdecimal, edit.correction))]
        return edits

    def _find(self, line: str, sentences: Sequence[Range]) -> Iterator[Range]:
        if "names" in self._kinds and not self._capitalizes_nouns(line):
            yield from _find_names(line, sentences)
        if "numbers" in self._kinds:
            yield from (number.span() for number in _NUMBER.finditer(line))
        if "quotations" in self._kinds:
            yield from _find_quotations(line, sentences)
        if "code" in self._kinds:
            yield from (word.span() for word in _CODE.finditer(line))
            yield from ((start - 1, end + 1) for start, end in sentences if _STATEMENT.search(line, start, end))
        tokens = list(WORD_OR_MARK.finditer(line)) if self._phrases else []
        folded = [_fold(token[0]) for token in tokens]
        for length, phrases in self._phrases.items():
            for at in range(len(tokens) - length + 1):
                if tuple(folded[at : at + length]) in phrases:
                    yield tokens[at].start(), tokens[at + length - 1].end()

    def _capitalizes_nouns(self, line: str) -> bool:
        if self._language:
            return self._language.startswith("de")
        return bool(_GERMAN.search(line)) and not is_english(filter(str.islower, WORD_OR_MARK.findall(line)))


def _fold(text: str) -> str:
    return text.casefold().replace("’", "'")


def _find_names(line: str, sentences: Sequence[Range]) -> Iterator[Range]:
    """Capitalized words inside a sentence. At its start, one counts if it is also such a name elsewhere in the line."""
    names, first_words = set(), []
    for start, end in sentences:
        for name in () if is_in_capitals(sentence := line[start:end]) else _NAME.finditer(sentence):
            left, right = start + name.start(), start + name.end()
            if not name.start() or _STARTS_CLAUSE.match(sentence, name.start()):
                first_words.append((left, left := left + len(name[0].split()[0])))
            if words := line[left:right].split():
                names.update(words)
                yield right - len(line[left:right].lstrip()), right
    yield from (word for word in first_words if line[slice(*word)] in names)


def _find_quotations(line: str, sentences: Sequence[Range]) -> Iterator[Range]:
    """A quotation may go on in another line, so a mark without a partner covers its side of its sentence."""
    starts = [start for start, _ in sentences]

    def sentence_at(position: int) -> Range:
        return sentences[max(bisect_right(starts, position) - 1, 0)]

    opened = None
    for mark in _DOUBLE_QUOTE.finditer(line):
        at = mark.start()
        before, after = line[at - 1 : at] or " ", line[at + 1 : at + 2] or " "
        is_opening = (before.isspace() or before in "([—") and not (
            after.isspace() or after in ",;:!?)" or line[at + 1 : at + 3] in (".", ". ")
        )
        if opened is not None and not is_opening:
            yield opened, at + 1
            opened = None
        elif is_opening or (before.isspace() and mark[0] != "”") or after.isalpha():
            if opened is not None:
                yield opened, sentence_at(opened)[1] + 1
            opened = at
        elif not before.isdecimal():  # inches
            yield sentence_at(at)[0] - 1, at + 1
    if opened is not None:
        yield opened, sentence_at(opened)[1] + 1
    yield from (quotation.span() for quotation in _SINGLE_QUOTATION.finditer(line))
