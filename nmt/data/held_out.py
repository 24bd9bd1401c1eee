"""Keeping the validation pairs apart from those that are trained on."""

import unicodedata
from collections import Counter
from itertools import accumulate

from nmt.data.corpus import Pair
from nmt.data.spool import Spool
from nmt.errors import UserError
from nmt.log import log

_MOST_HELD_OUT = 1000
_MOST_LOST = 5000  # pairs, with the repeats of held-out sources
_USUAL_OVERLAP = 0.02  # of a validation set; short sentences recur by chance


def hold_out(spools: dict[str, Spool]) -> list[Pair]:
    """Draw pairs from the first corpus, and take all pairs with their sources out of training."""
    first, *others = spools.values()
    drawn = first.pairs(first.draw(min(max(first.size // 20, 1), _MOST_HELD_OUT)))
    sources = {_key(source) for source, _ in drawn}
    related = first.find(lambda source, _: _key(source) in sources)
    counts = Counter(_key(source) for source, _ in related.values())
    # Training loses every repeat, so a frequent source stays there.
    rarest, most = sorted(counts, key=counts.__getitem__), min(first.size // 10, _MOST_LOST)
    sources = set(rarest[: max(sum(lost <= most for lost in accumulate(map(counts.__getitem__, rarest))), 1)])
    related = {row: pair for row, pair in related.items() if _key(pair[0]) in sources}
    if len(related) == first.size:
        raise UserError("data.train has one source sentence, too few to hold any out; give data.valid")
    first.training[list(related)] = False
    # Another corpus may be made of the same text: copied, corrupted, back-translated or the other way round.
    texts = {_key(text) for pair in related.values() for text in pair}
    for spool in others:
        spool.training[list(spool.find(lambda source, target: _key(source) in texts or _key(target) in texts))] = False
    valid = [pair for pair in dict.fromkeys(drawn) if _key(pair[0]) in sources]
    repeats = sum(int((~spool.training).sum()) for spool in spools.values()) - len(valid)
    also = f", and {repeats} more that repeat their text are not trained on" if repeats else ""
    log.info(f"No data.valid was given, so {len(valid)} training pairs are held out for validation{also}.")
    return valid


def warn_of_overlap(spools: dict[str, Spool], valid: list[Pair]) -> None:
    """The user has chosen both sets, as one does to see a model overfit, so both stay as they are."""
    sources = {_key(source) for source, _ in valid if source}
    found = (spool.find(lambda source, _: _key(source) in sources) for spool in spools.values())
    shared = {_key(source) for pairs in found for source, _ in pairs.values()}
    if len(shared) > _USUAL_OVERLAP * len(sources):
        log.warning(
            f"{len(shared) / len(sources):.0%} of the sources of data.valid are also trained on, so its scores will "
            "be too high. Take them out of one or the other, or leave out data.valid."
        )


def _key(text: str) -> str:
    """What a sentence and its repeats have in common."""
    return unicodedata.normalize("NFC", text.lower())
