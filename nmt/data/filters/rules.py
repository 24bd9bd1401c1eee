"""All the rules that judge a pair, set up for one corpus from a sample of it."""

from collections.abc import Collection, Sequence
from itertools import compress

import numpy as np

from nmt.data.filters.alignment import AlignmentFilter
from nmt.data.filters.duplicates import HashSet, hash_texts
from nmt.data.filters.junk import is_markup, is_mojibake, is_name, similarity, without_tags
from nmt.data.filters.language_id import Languages, can_identify, detect_languages, is_other_language
from nmt.data.filters.words import normalize
from nmt.io.pairs import Pair
from nmt.text.tags import inline_tag

_MAX_IDENTIFIED = 2000  # pairs, to detect the languages
_ALIKE, _NEAR_COPY, _EQUAL = 60, 85, 100  # similarities
_MIN_NEAR_COPY_LENGTH = 30
_MOST = 0.8


class Rules:
    """`languages` are those that the user gave, and `test_texts` are hashes of normalized texts.

    The sample must be in random order, and have no empty side.
    """

    def __init__(
        self,
        sample: Sequence[Pair],
        languages: Languages,
        skip: Collection[str] = (),
        test_texts: HashSet | None = None,
    ) -> None:
        self._skip, self._test_texts = set(skip), test_texts or HashSet()
        first = dict.fromkeys(sample[:_MAX_IDENTIFIED])
        self._learn_languages([pair for pair in first if not is_markup(pair)], languages)
        self.alignment: AlignmentFilter | None = None

    def learn_alignment(self, passed: Sequence[Pair]) -> None:
        """Add the rules for misaligned and truncated pairs. `passed` is a sample that passes the others."""
        if passed and not self._skip >= {"misaligned", "truncated"}:
            self.alignment = AlignmentFilter(passed)

    def _learn_languages(self, sample: Sequence[Pair], given: Languages) -> None:
        has_tags = 2 * sum(bool(inline_tag(source, False)) for source, _ in sample) > len(sample)
        detected = (None, None) if has_tags else detect_languages(sample)  # a tag may name each pair's language
        self.languages = source, target = given[0] or detected[0], given[1] or detected[1]
        scores = [similarity(*texts, _ALIKE) for texts in zip(*_normalize_sides(sample), strict=True)]
        is_alike = sum(map(bool, scores)) > _MOST * len(scores)
        # A corrector's corpus: its sides may be equal, and case and punctuation are what it teaches.
        self.is_monolingual = source == target if source and target else is_alike
        differing = [score for score in scores if score < _EQUAL]
        self._are_close = len(differing) >= 20 and sum(map(bool, differing)) > _MOST * len(differing)

    def judge(self, pairs: Sequence[Pair]) -> tuple[list[str], np.ndarray]:
        """Return the rule that rejects each pair, or else "", and the hash by which its duplicates are known."""
        sources, targets = _normalize_sides(pairs)
        is_tested = self._test_texts.contains(hash_texts(sources)) | self._test_texts.contains(hash_texts(targets))
        reasons = list(map(self._first_broken_rule, pairs, sources, targets, is_tested.tolist()))
        rows = [row for row, reason in enumerate(reasons) if not reason]
        for row, reason in zip(rows, self.judge_alignment([pairs[row] for row in rows]), strict=True):
            reasons[row] = reason
        compared = pairs if self.is_monolingual else zip(sources, targets, strict=True)
        return reasons, hash_texts(map("\t".join, compared))

    def judge_alignment(self, passed: Sequence[Pair]) -> list[str]:
        """Apply only the rules of `learn_alignment`, to pairs that pass the others."""
        reasons = [""] * len(passed)
        if self.alignment and passed:
            for name, is_rejected in zip(("truncated", "misaligned"), self.alignment.judge(passed), strict=True):
                for row in compress(range(len(passed)), is_rejected) if name not in self._skip else ():
                    reasons[row] = name
        return reasons

    def _first_broken_rule(self, pair: Pair, source: str, target: str, is_tested: bool) -> str:
        """`source` and `target` are normalized."""
        skip = self._skip
        if is_tested and "overlap" not in skip:
            return "overlap"
        if "mojibake" not in skip and (is_mojibake(pair[0]) or is_mojibake(pair[1])):
            return "mojibake"
        if "markup" not in skip and is_markup(pair):
            return "markup"
        if "<" in pair[0]:  # tags make the sides alike, and are in no language
            pair = without_tags(pair[0]), without_tags(pair[1])
            source, target = normalize(pair)
        if not self.is_monolingual and self._is_copy(source, target):
            if is_name(pair[0]):
                return ""
            if "copy" not in skip:
                return "copy"
        if "language" not in skip and (self._is_foreign(pair, 0) or self._is_foreign(pair, 1)):
            return "language"
        return ""

    def _is_copy(self, source: str, target: str) -> bool:
        """A short translation may be much like its source, and so may any between close languages."""
        if self._are_close or len(source) < _MIN_NEAR_COPY_LENGTH:
            return source == target
        return bool(similarity(source, target, _NEAR_COPY))

    def _is_foreign(self, pair: Pair, side: int) -> bool:
        language = self.languages[side]
        return (
            language is not None and can_identify(language) and is_other_language(pair[side], language, pair[1 - side])
        )


def _normalize_sides(pairs: Sequence[Pair]) -> tuple[list[str], list[str]]:
    return normalize([source for source, _ in pairs]), normalize([target for _, target in pairs])
