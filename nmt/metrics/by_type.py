"""MaxMatch's counts for each error type."""

from collections import Counter
from collections.abc import Sequence

from nmt.io.m2 import AnnotatedSentence, classify_edit
from nmt.metrics.maxmatch import MaxMatch, best_annotators
from nmt.text.correction.error_types import REASONS, has_english


def count_by_type(hypotheses: Sequence[str], gold: Sequence[AnnotatedSentence]) -> dict[str, MaxMatch]:
    """The counts add up to the corpus's. As in ERRANT, a correct edit counts under the type of its gold edit.

    Gold edits keep the types in their M2 file, if those are ERRANT's. All other edits are classified here.
    """
    correct, proposed, expected = Counter[str](), Counter[str](), Counter[str]()
    is_english = has_english(" ".join(sentence.source for sentence in gold))
    for sentence, (matching, _) in zip(gold, best_annotators(hypotheses, gold), strict=True):
        tokens = sentence.source.split()
        types = [
            edit.type if edit.type in (*REASONS, "UNK") else classify_edit(edit, tokens, is_english)
            for edit in matching.gold
        ]
        expected.update(types)
        for edit, index in matching.proposed:
            proposed[classify_edit(edit, tokens, is_english) if index is None else types[index]] += 1
        correct.update(types[index] for _, index in matching.proposed if index is not None)
    names = sorted(proposed | expected, key=lambda name: (-expected[name], name))
    return {name: MaxMatch(correct[name], proposed[name], expected[name]) for name in names}
