"""Tag projection: putting a sentence's tags into its translation, around the aligned words.

Each element gets a run of target words inside its parent's, and siblings share no word, so the result is well nested.
A tag with no partner in the sentence goes between two words. Those tags keep their order.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nmt.text.markup.extraction import Markup, Tag
from nmt.text.word_alignment import WordAlignment, best_run, map_offsets
from nmt.text.words import is_unspaced

# The costs of a place between two words, where each alignment link that crosses it costs 1.
_OFF_DIAGONAL, _AWAY_FROM_ITS_WORD, _AVOIDED = 0.2, 2.0, 50.0
_ORDERED = re.compile(r"w?br|[be]x|[se]c|\d+")  # breaks, XLIFF's paired empty tags, and numbered ones
_OWN_WORD = 0.3  # an element's share in a target word


class _Group(NamedTuple):
    """Tags that are placed together: an element, tags inside one word, or the lone tags between two words."""

    tags: range
    source: range  # of words; empty for lone tags
    is_element: bool = False


class _Content(NamedTuple):
    """What is inside an element, and the target words that it may take."""

    tags: range
    source: range
    target: range


def project_tags(markup: Markup, alignment: WordAlignment, pinned: Markup | None = None) -> Markup:
    """`pinned` is a start of the translation that has some of the tags already, such as a target prefix."""
    tags, placed, start = list(markup.tags), list(pinned.tags if pinned else ()), 0
    for tag in placed:
        start = len(pinned.plain) if pinned else 0
        if same := next((one for one in tags if one.text == tag.text), None):
            tags.remove(same)
    if alignment.target == markup.plain and not placed:
        return markup
    for tag in _Projection(tags, alignment).place(start):
        earliest = max(placed[-1].offset + placed[-1].width if placed else 0, start)
        offset = max(tag.offset, earliest)
        placed.append(tag._replace(offset=offset, width=tag.width * (alignment.target[offset : offset + 1] == " ")))
    # An element that has moved took its empty tags along. A break or a <bx/> needs its order more than its element.
    in_order = (tag.text for tag in markup.tags if _keeps_order(tag))
    for index, tag in enumerate(placed):
        if _keeps_order(tag) and not start:
            placed[index] = tag._replace(text=next(in_order))
    return Markup(alignment.target, placed)


def _keeps_order(tag: Tag) -> bool:
    return tag.kind == "empty" and bool(_ORDERED.fullmatch(tag.name))


class _Projection:
    def __init__(self, tags: Sequence[Tag], alignment: WordAlignment) -> None:
        self._tags, self._alignment, self._partners = tags, alignment, _find_partners(tags)
        self._source, self._target = alignment.source_words, alignment.target_words

    def place(self, start: int) -> Iterator[Tag]:
        """Yield the tags in their new order. This keeps its own stack, since elements may nest deeply."""
        words = range(sum(first < start for first, _ in self._target), len(self._target))
        stack: list[Tag | _Content] = [_Content(range(len(self._tags)), range(len(self._source)), words)]
        while stack:
            if isinstance(item := stack.pop(), Tag):
                yield item
            else:
                stack += reversed(self._place_children(item))

    def _place_children(self, parent: _Content) -> list[Tag | _Content]:
        groups, runs = self._groups(parent), {}
        is_free = np.isin(np.arange(len(self._target)), parent.target)
        for group in sorted((group for group in groups if group.source), key=lambda group: len(group.source)):
            run = parent.target if group.source == parent.source else self._run(group, is_free)
            if run:
                runs[group], is_free[run.start : run.stop] = run, False
        lone = [group for group in groups if group not in runs]
        order = [(run.start, 1, self._around(group, run)) for group, run in runs.items()]
        for group, at in zip(lone, self._boundaries(lone, parent, list(runs.values())), strict=True):
            order.append((at, 0, [self._between(self._tags[i], at, parent) for i in group.tags]))
        return [item for *_, items in sorted(order, key=lambda entry: entry[:2]) for item in items]

    def _groups(self, parent: _Content) -> list[_Group]:
        groups: list[_Group] = []
        first = parent.tags.start
        while first < parent.tags.stop:
            last = self._partners.get(first, first)
            start, end = self._tags[first].offset, self._tags[last].offset
            words = self._alignment.source_indices(start, end)
            if first == last and self._tags[first].kind != "empty":  # it must keep its order, so it leaves its word
                words = range(words.stop, words.stop)
            group = _Group(range(first, last + 1), words, is_element=start < end and bool(words))
            if groups and self._share_a_place(previous := groups[-1].source, words):
                group = _Group(range(groups.pop().tags.start, last + 1), range(previous.start, words.stop))
            groups.append(group)
            first = last + 1
        return groups

    def _share_a_place(self, one: range, other: range) -> bool:
        """Whether these source words overlap, or become one compound. Empty ranges must be equal."""
        if not (one and other and one.stop == other.start and self._target):
            return other.start < one.stop if one else not other and other.start == one.start
        shares = [self._alignment.shares(words) for words in (one, other)]
        word = shares[0].argmax()
        return bool(
            word == shares[1].argmax() and min(np.delete(side, word).max(initial=0) for side in shares) < _OWN_WORD
        )

    def _run(self, group: _Group, is_free: np.ndarray) -> range:
        """Words decide where an element goes. If it starts or ends with a mark, it takes the aligned marks there."""
        alignment, shares = self._alignment, self._alignment.shares(group.source)
        is_word = alignment.is_source_word[group.source.start : group.source.stop]
        (words,) = (alignment.is_target_word | ~is_free).nonzero()
        if not (is_word.any() and (run := best_run(shares[words], is_free[words]))):
            return best_run(shares, is_free)
        start, end, may_take = (
            words[run[0]],
            words[run[-1]] + 1,
            is_free & ~alignment.is_target_word & (shares > _OWN_WORD),
        )
        while not is_word[0] and start and may_take[start - 1]:
            start -= 1
        while not is_word[-1] and end < len(shares) and may_take[end]:
            end += 1
        return range(start, end)

    def _around(self, group: _Group, run: range) -> list[Tag | _Content]:
        tags, (start, end) = self._tags, (self._target[run[0]][0], self._target[run[-1]][1])
        first, last = self._source[group.source[0]][0], self._source[group.source[-1]][1]
        source, target = self._alignment.source[first:last], self._alignment.target[start:end]
        is_copy = source.split() == target.split()
        if group.is_element and not is_copy:
            opening, closing = tags[group.tags[0]], tags[group.tags[-1]]
            content = _Content(group.tags[1:-1], group.source, run)
            return [opening._replace(offset=start, width=0), content, closing._replace(offset=end, width=0)]
        offsets = np.append(map_offsets(source, target), len(target)).clip(0, len(target)) + start  # as in H<sub>2
        offsets[0] = start
        for space in re.finditer(r"\s+", source) if len(run) == 1 and not is_copy else ():  # a compound has none
            offsets[space.start() : space.end()] = offsets[space.end()]
        for left, right in () if is_copy else self._alignment.whole_targets:
            offsets[(left < offsets) & (offsets < right)] = right
        return [
            tags[i]._replace(offset=int(offsets[np.clip(tags[i].offset - first, 0, len(source))])) for i in group.tags
        ]

    def _boundaries(self, groups: list[_Group], parent: _Content, taken: list[range]) -> Iterator[int]:
        """For each group, yield the target word that it goes before."""
        source, target = parent.source, parent.target
        places, previous = np.arange(target.start, target.stop + 1), -1
        for index, group in enumerate(groups):
            at = group.source.start
            if not source.start < at < source.stop:
                previous = max(previous, target.start if at <= source.start else target.stop)
                yield previous
                continue
            before = self._alignment.shares(range(at))[target.start : target.stop]
            costs = np.concatenate([[0], (1 - 2 * before).cumsum()])
            costs += _OFF_DIAGONAL * np.abs(places - target.start - len(target) * (at - source.start) / len(source))
            if self._tags[group.tags[0]].offset == self._source[at - 1][1] and not self._tags[group.tags[0]].width:
                costs[1:] -= _AWAY_FROM_ITS_WORD * self._alignment.weights[target.start : target.stop, at - 1]
            if self._source[at - 1][1] < self._source[at][0]:
                costs[1:-1] += [_AVOIDED * (not self._is_space_before(word)) for word in target[1:]]
            # Leave a word on each side of every break, so that no line or cue is empty.
            later = sum(source.start < one.source.start < source.stop for one in groups[index + 1 :])
            if self._tags[group.tags[0]].kind == "empty":
                costs += _AVOIDED * ((places <= max(previous, target.start)) | (places >= target.stop - later))
            for run in taken:
                costs[(run.start < places) & (places < run.stop)] = np.inf
            costs[places < previous] = np.inf
            yield (previous := int(places[costs.argmin()]))

    def _is_space_before(self, word: int) -> bool:
        end, start = self._target[word - 1][1], self._target[word][0]
        return end < start or (is_unspaced(self._alignment.target[start]) and self._alignment.is_target_word[word])

    def _between(self, tag: Tag, word: int, parent: _Content) -> Tag:
        """Put a tag before a target word, on the same side of the space as in the source."""
        if not parent.target:
            return tag._replace(offset=len(self._alignment.target), width=0)
        if word in (parent.target.start, parent.target.stop):
            goes_right = word == parent.target.start and not (word and tag.kind == "close")
            offset = self._target[word][0] if goes_right else self._target[word - 1][1]
            return tag._replace(offset=offset, width=0)
        text, end, start = self._alignment.source, self._target[word - 1][1], self._target[word][0]
        has_space_before, has_space_after = text[tag.offset - 1].isspace(), text[tag.offset : tag.offset + 1].isspace()
        if has_space_before and has_space_after and end < start:
            return tag._replace(offset=end, padding=" ")
        return tag._replace(offset=start if has_space_before else end)


def _find_partners(tags: Sequence[Tag]) -> dict[int, int]:
    """The index of each start tag's end tag. Of two elements that overlap, the later one is taken for lone tags."""
    partners, stack = {}, list[int]()
    opened: dict[str, list[int]] = {}
    for index, tag in enumerate(tags):
        if tag.kind == "open":
            stack.append(index)
            opened.setdefault(tag.name, []).append(index)
        elif tag.kind == "close" and opened.get(tag.name):
            partners[first := opened[tag.name][-1]] = index
            while stack and stack[-1] >= first:
                opened[tags[stack.pop()].name].pop()
    return partners
