"""Tokenized text, which has spaces around its punctuation, and keeping a text's own spacing in its correction."""

from collections.abc import Iterable
from itertools import accumulate, cycle

import regex

from nmt.text.correction.edits import changed_spans
from nmt.text.words import WORD_OR_MARK, is_punctuation

_CLITIC = r"(?i:n['’]t|['’](?:s|d|m|ll|re|ve))\b"
_TOKEN = regex.compile(rf"({_CLITIC}|\p{{Latin}}{{1,30}}?(?={_CLITIC})|{WORD_OR_MARK.pattern})", regex.V1)
_CLOSING, _OPENING = r"[,.;:!?%)\]”]", r"[(\[“$£]"
_TOKENIZERS_SPACE = regex.compile(rf"(?<=\S) (?={_CLOSING}++(?!\w)|{_CLITIC})|(?<={_OPENING}) (?=\S)")
_QUOTE = regex.compile(r'(?<!\S)"(?!\S)')
# Only a mark at the edge of a word is split off, so addresses and numbers stay whole.
_MISSING_SPACE = regex.compile(
    rf'(?<=[^\s.!?])(?=(?:[,;:!?)”"]|\.(?=[)”"]{{0,4}}$))[,;:.!?)”"]{{0,4}}(?!\S))|(?<=\p{{L}})(?={_CLITIC})'
    r'|(?<=[.!?])(?=[,)”"]{1,4}(?!\S))|(?<=(?<!\S)[(“"]{1,4})(?=\S)'
)
# Writers put a space before other marks too, by mistake or in French, so those show nothing.
_DETACHED = regex.compile(rf"(?<=\S) (?:\.(?!\S)|{_CLITIC})")
_ATTACHED = regex.compile(
    rf"\p{{L}}(?:[,;!?](?!\S)|(?<=\p{{Ll}}{{2}})(?<!\b(?:Mrs|etc|vs))\.(?!\S)|(?<! n)(?={_CLITIC}))"
)
_MIN_VOTES, _MAJORITY = 10, 0.8
_ENDS_CLAUSE = frozenset(",.;:!?")


def detect_tokenized(line: str) -> bool | None:
    """Whether a line's punctuation is detached. None if it has both kinds, or neither."""
    is_detached, is_attached = bool(_DETACHED.search(line)), bool(_ATTACHED.search(line))
    return None if is_detached == is_attached else is_detached


def are_tokenized(lines: Iterable[str]) -> bool | None:
    """Whether a text is tokenized as a whole. None if too few of its lines tell, or if they disagree."""
    votes = [vote for line in lines if (vote := detect_tokenized(line)) is not None]
    return next(
        (style for style in (True, False) if votes.count(style) >= max(_MAJORITY * len(votes), _MIN_VOTES)), None
    )


def tokenize(sentence: str) -> str:
    """Split off punctuation and English clitics, roughly as the Penn Treebank does."""
    return _MISSING_SPACE.sub(" ", sentence)


def detokenize(text: str) -> str:
    """It only removes spaces. Straight quotation marks are taken to open and close in turn."""
    first, *others = _QUOTE.split(text)
    parts = [first]
    for part, opens in zip(others, cycle((True, False))):
        if not opens or not part.strip():
            parts[-1] = parts[-1].removesuffix(" ")
        parts.append(part.removeprefix(" ") if opens else part)
    return _TOKENIZERS_SPACE.sub("", '"'.join(parts))


def keep_spacing(source: str, corrected: str, is_source_tokenized: bool) -> str:
    """Give `corrected` the spaces that `source` has around its punctuation, and space new marks in the same style."""
    (old, old_gaps), (new, gaps) = _split(source), _split(corrected)
    origins: list[int | None] = []  # for each new token, the index of the one that it keeps
    position = 0
    for start, end, first, last in [*changed_spans(old, new), (len(old), len(old), len(new), len(new))]:
        origins += [*range(position, start), *[None] * (last - first)]
        position = end

    def old_gap(at: int) -> str | None:
        """The source's gap before new[at], if a kept mark is beside it, with its old neighbor or a word for a word."""
        left, right = origins[at - 1], origins[at]
        for mark, other, side in ((right, at - 1, -1), (left, at, 1)):
            if mark is not None and is_punctuation(old[mark]) and 0 <= mark + side < len(old):
                are_words = not (is_punctuation(old[mark + side]) or is_punctuation(new[other]))
                if are_words or origins[other] == mark + side:
                    return old_gaps[max(mark, mark + side)]
        return None

    styled = _gaps_by_offset(tokenize(corrected) if is_source_tokenized else _TOKENIZERS_SPACE.sub("", corrected))
    for at, offset in enumerate(accumulate(map(len, new[:-1])), 1):
        if (gap := old_gap(at)) is None:
            gaps[at] = styled.get(offset, "")
        elif is_source_tokenized or not _mends_spacing(new, at, gap, gaps[at]):
            gaps[at] = gap
    return "".join(gap + token for gap, token in zip(gaps, [*new, ""], strict=True))


def _gaps_by_offset(text: str) -> dict[int, str]:
    """Each run of white space, by the number of other characters before it."""
    parts = regex.split(r"(\s+)", text)
    return dict(zip(accumulate(map(len, parts[::2])), parts[1::2], strict=False))


def _mends_spacing(tokens: list[str], at: int, old_gap: str, gap: str) -> bool:
    """Whether the gap before tokens[at] goes from "word , word" or "word,word" toward "word, word"."""
    if old_gap == " " and not gap:
        return tokens[at] in _ENDS_CLAUSE
    is_between_words = at > 1 and len(tokens[at - 2]) > 1 and tokens[at - 2].isalpha() and tokens[at].isalpha()
    return not old_gap and gap == " " and tokens[at - 1] in _ENDS_CLAUSE and is_between_words


def _split(text: str) -> tuple[list[str], list[str]]:
    """The tokens, and the white space before each and at the end."""
    parts = _TOKEN.split(text)
    return parts[1::2], parts[::2]
