"""Learning a shortlist from a corpus, or from a model's own translations."""

from collections.abc import Iterable, Sequence
from itertools import chain

from nmt.data.corpus import reservoir_sample
from nmt.decode.config import SearchConfig
from nmt.decode.engine.client import EngineClient
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.pipeline import translate_stream
from nmt.decode.processing.frontend import MAX_UNSPLIT_TOKENS, Frontend
from nmt.decode.processing.pairs import Pair, encode_targets, split_pair
from nmt.decode.shortlist.learning import MAX_PAIRS, learn_shortlist
from nmt.decode.windows import full_windows
from nmt.errors import UserError
from nmt.formats.shortlist import Shortlist, direction_name
from nmt.log import log


def learn_from_text(
    rows: Iterable[tuple[str, ...]],
    has_targets: bool,
    spec: EnsembleSpec,
    engine: EngineClient,
    config: SearchConfig,
    frequent: int | None,
) -> Shortlist:
    """Each row is a source and its target, or only a source, which the model then translates."""
    if (factor_count := len(spec.tokenizers.factors)) and not has_targets:
        raise UserError("this model needs source factors; translate the text first, and give the result as the targets")
    frontend = Frontend(spec, config, factor_count)  # pairs need no labels
    numbered = ((number, row) for number, row in enumerate(rows, 1) if all(map(str.strip, row)))
    sample = sorted(reservoir_sample(numbered, MAX_PAIRS))
    pairs: Sequence[Pair] = [(row[0], row[-1]) for _, row in sample]
    if not has_targets:
        log.info(f"Translating {len(sample):,} lines.")
        windows = translate_stream(full_windows(row for _, row in sample), frontend, engine)
        pairs = [
            (row[0], best.tokens) for (_, row), (best, *_) in zip(sample, chain.from_iterable(windows), strict=True)
        ]
    sentences = [
        one for (number, _), pair in zip(sample, pairs, strict=True) for one in split_pair(frontend, *pair, number)
    ]
    tokenizers = frontend.tokenizers
    targets = [ids[:MAX_UNSPLIT_TOKENS] for ids in encode_targets(frontend, [target for _, target in sentences])]
    sources = [ids[:MAX_UNSPLIT_TOKENS] for ids in tokenizers.source.encode([source for source, _ in sentences])]
    prefixes = {frontend.tags.split(line)[0] or "" for line, _ in pairs} if frontend.tags else {frontend.prefix}
    directions = [direction_name(prefix, frontend.direction.languages) for prefix in prefixes]
    return learn_shortlist(sources, targets, tokenizers, directions, frequent)
