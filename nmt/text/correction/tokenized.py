"""Tokenized text, which has spaces around its punctuation, and keeping a text's own spacing in its correction."""

from collections.abc import Iterable
from itertools import cycle

import regex

from nmt.text.correction.edits import changed_spans
from nmt.text.words import WORD_OR_MARK

_CLITIC = r"(?i:n['’]t|['’](?:s|d|m|ll|re|ve))\b"
_CLOSING, _OPENING = r"[,.;:!?%)\]”]", r"[(\[“$£]"
_TOKENIZERS_SPACE = regex.compile(rf"(?<=\S) (?={_CLOSING}++(?!\w)|{_CLITIC})|(?<={_OPENING}) (?=\S)")
_QUOTE = regex.compile(r'(?<!\S)"(?!\S)')
# Only a mark at the edge of a word is split off, so addresses and numbers stay whole.
_MISSING_SPACE = regex.compile(
    rf'(?<=[^\s.!?])(?=(?:[,;:!?)”"]|\.(?=[)”"]*+$))[,;:.!?)”"]*+(?!\S))|(?<=\p{{L}})(?={_CLITIC})'
    r'|(?<=[.!?])(?=[,)”"]++(?!\S))|(?<=(?<!\S)[(“"]++)(?=\S)'
)
# French puts a space before ; : ! and ?, so those show nothing.
_DETACHED = regex.compile(rf"(?<=\S) (?:[,.](?!\S)|[!?]\s*+$(?<=^[ -~]*)|{_CLITIC})")
_ATTACHED = regex.compile(rf"\p{{L}}(?:[,;!?](?!\S)|(?<=\p{{Ll}}{{4}})\.\s*+$|(?<! n)(?={_CLITIC}))")
_MIN_TOKENIZED_FRACTION = 0.8
_ENDS_CLAUSE = frozenset(",.;:!?")


def is_tokenized(line: str) -> bool:
    """Whether the line has detached punctuation, and none that is attached."""
    return bool(_DETACHED.search(line)) and not _ATTACHED.search(line)


def are_tokenized(lines: Iterable[str]) -> bool:
    """Whether a text is tokenized as a whole. One with fewer than ten telling lines is not."""
    votes = [is_tokenized(line) for line in lines if _DETACHED.search(line) or _ATTACHED.search(line)]
    return len(votes) >= 10 and sum(votes) >= _MIN_TOKENIZED_FRACTION * len(votes)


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
    styled = _split(tokenize(corrected) if is_source_tokenized else _TOKENIZERS_SPACE.sub("", corrected))[1]
    for at in range(1, len(new)):
        left, right = origins[at - 1], origins[at]
        keeps_left, keeps_right = left is not None and _is_mark(new[at - 1]), right is not None and _is_mark(new[at])
        if left is not None and right == left + 1 and (keeps_left or keeps_right):
            if is_source_tokenized or not _mends_spacing(new, at, old_gaps[left + 1], gaps[at]):
                gaps[at] = old_gaps[left + 1]
        elif keeps_right and not _is_mark(new[at - 1]) and _gap_is_its_own(old, right, -1):
            gaps[at] = old_gaps[right or 0]
        elif keeps_left and not _is_mark(new[at]) and _gap_is_its_own(old, left, 1):
            gaps[at] = old_gaps[(left or 0) + 1]
        else:
            gaps[at] = styled[at]
    return "".join(gap + token for gap, token in zip(gaps, [*new, ""], strict=True))


def _gap_is_its_own(tokens: list[str], mark: int | None, side: int) -> bool:
    """Whether a word was on that side of the mark, so that the gap suits another word too."""
    return mark is not None and 0 <= mark + side < len(tokens) and not _is_mark(tokens[mark + side])


def _mends_spacing(tokens: list[str], at: int, old_gap: str, gap: str) -> bool:
    """Whether the gap before tokens[at] goes from "word , word" or "word,word" toward "word, word"."""
    if old_gap == " " and not gap:
        return tokens[at] in _ENDS_CLAUSE
    is_between_words = at > 1 and len(tokens[at - 2]) > 1 and tokens[at - 2].isalpha() and tokens[at].isalpha()
    return not old_gap and gap == " " and tokens[at - 1] in _ENDS_CLAUSE and is_between_words


def _is_mark(token: str) -> bool:
    return not token.isalnum()


_TOKEN = regex.compile(rf"({_CLITIC}|\p{{L}}+?(?={_CLITIC})(?<!\p{{L}}{{30}})|{WORD_OR_MARK.pattern})", regex.V1)


def _split(text: str) -> tuple[list[str], list[str]]:
    """The tokens, and the white space before each and at the end."""
    parts = _TOKEN.split(text)
    return parts[1::2], parts[::2]
