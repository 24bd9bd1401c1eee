"""Occlusion: which output tokens lose probability when a source word is masked (Li et al., 2019).

It costs a forced pass for each word, but needs no attention. So it settles where a glossary term goes in a model
without shifted layers.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from nmt.decode.processing.frontend import Frontend
from nmt.decode.request import Job
from nmt.text.protected import placeholder
from nmt.text.sentences import Range


def occlusion_drops(
    frontend: Frontend, cases: Sequence[tuple[str, str, Sequence[Range], list[int]]]
) -> Job[list[list[np.ndarray]]]:
    """Each case is a source prefix, a source, ranges of that, and target ids. Return each range's drops [target]."""
    texts = [
        prefix + text
        for prefix, source, ranges, _ in cases
        for text in (source, *(source[:start] + placeholder(1) + source[end:] for start, end in ranges))
    ]
    sources = zip(frontend.tokenizers.source.encode(texts), frontend.other_sources(texts), strict=True)
    segments = [
        frontend.options(prefix).pair(ids, target, others)
        for prefix, _, ranges, target in cases
        for ids, others in islice(sources, len(ranges) + 1)
    ]
    results = iter((yield segments) if segments else ())
    drops = []
    for _, _, ranges, _ in cases:
        whole, *occluded = (
            np.nan_to_num(one.log_probs[:-1], neginf=-1e3) for (one,) in islice(results, len(ranges) + 1)
        )
        drops.append([whole - one for one in occluded])
    return drops
