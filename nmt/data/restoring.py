"""Keeping what a tokenizer loses, such as unknown characters and doubled spaces, out of a corrector's edits."""

from bisect import bisect_right

from nmt.data.edits import find_edits


def restore(original: str, seen: str, output: str) -> str:
    """`original` with the edits that turn `seen`, which is what the tokenizer made of it, into `output`.

    An edit is left out if it touches a word that the model never saw whole, or only changes the spaces beside a loss.
    """
    if seen == original:
        return output
    if not seen.strip():
        return original
    seen, output = (" ".join(filter(None, text.split(" "))) for text in (seen, output))  # a lost word leaves its space
    losses = find_edits(seen, original)
    ends, edits = [loss.end for loss in losses], list(losses)
    borders = {*ends, *(loss.start for loss in losses)}
    for edit in find_edits(seen, output):
        if borders & {edit.start, edit.end} and not (seen[edit.start : edit.end] + edit.correction).strip():
            continue
        following = bisect_right(ends, edit.start)
        if following == len(losses) or edit.end <= losses[following].start:
            edits.append(edit)
    parts, position = [], 0
    for edit in sorted(edits, key=lambda one: (one.start, one.end)):
        parts += [seen[position : edit.start], edit.correction]
        position = edit.end
    return "".join(parts) + seen[position:]
