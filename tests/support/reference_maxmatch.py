"""MaxMatch as its paper and its official scorer define it: every arc is listed, and every shortest path is tried."""

from functools import cache


def _optimal_steps(source, hypothesis, replacement):
    end = len(source), len(hypothesis)

    def steps(i, j):
        if i < end[0]:
            yield (i + 1, j), 1
        if j < end[1]:
            yield (i, j + 1), 1
        if i < end[0] and j < end[1]:
            yield (i + 1, j + 1), 0 if source[i] == hypothesis[j] else replacement

    @cache
    def distance(node):
        return min((cost + distance(after) for after, cost in steps(*node)), default=0)

    found, waiting = set(), [(0, 0)]
    while waiting:
        node = waiting.pop()
        for after, cost in steps(*node):
            if cost + distance(after) == distance(node) and (node, after, cost == 0) not in found:
                found.add((node, after, cost == 0))
                waiting.append(after)
    return found


def _arcs(source, hypothesis):
    """Each arc's length and unchanged tokens, and the single steps, once for each distance that has them."""
    steps = [*_optimal_steps(source, hypothesis, 1), *_optimal_steps(source, hypothesis, 2)]
    arcs = {(start, end): (1, int(is_same)) for start, end, is_same in steps}
    for middle in sorted({end for _, end in arcs}):
        for first in [arc for arc in arcs if arc[1] == middle]:
            for second in [arc for arc in arcs if arc[0] == middle]:
                length, unchanged = (one + other for one, other in zip(arcs[first], arcs[second], strict=True))
                if unchanged <= 2 and length < arcs.get((first[0], second[1]), (10**6,))[0]:
                    arcs[first[0], second[1]] = length, unchanged
    return {arc: sizes for arc, sizes in arcs.items() if sizes[0] == 1 or sizes[0] > sizes[1]}, steps


def _rewarded_insertions(arcs, edits, matches):
    """From the left end, and then from the other after each miss."""
    rewarded, is_left = set(), True
    while arcs:
        arc = arcs.pop(0 if is_left else -1)
        hits = [index for index, edit in enumerate(edits) if matches(arc, edit)]
        if not hits:
            is_left = not is_left
            continue
        rewarded.add(arc)
        edits = edits[hits[0] + 1 :] if is_left else edits[: hits[-1]]
        while arcs and (arcs[0][0] != arc[1] if is_left else arcs[-1][1] != arc[0]):
            arcs.pop(0 if is_left else -1)
    return rewarded


def possible_counts(source, hypothesis, gold):
    """Correct and proposed edits on each shortest path. The definition leaves ties open."""

    def matches(arc, edit):
        (start, left), (end, right) = arc
        return (start, end) == (edit.start, edit.end) and " ".join(hypothesis[left:right]) in edit.corrections

    arcs, steps = _arcs(source, hypothesis)
    rewarded = {arc for arc in arcs for edit in gold if edit.start < edit.end and matches(arc, edit)}
    listed = [step[:2] for step in steps] + [arc for arc, (length, _) in arcs.items() if length > 1]
    for row in {edit.start for edit in gold if edit.start == edit.end}:
        insertions = sorted(arc for arc in listed if arc[0][0] == arc[1][0] == row)
        rewarded |= _rewarded_insertions(insertions, [edit for edit in gold if edit.start == edit.end == row], matches)

    @cache
    def shortest(node, first_gold):
        paths = []
        for arc, (length, unchanged) in arcs.items():
            if arc[0] == node:
                is_edit = length > unchanged
                hits = [n for n in range(first_gold, len(gold)) if is_edit and matches(arc, gold[n])]
                weight, counts = shortest(arc[1], hits[0] + 1 if hits else first_gold)
                weight += -(10**9) if arc in rewarded else 1000 * length + is_edit
                paths.append((weight, {(correct + bool(hits), proposed + is_edit) for correct, proposed in counts}))
        if not paths:
            return 0, {(0, 0)}
        least = min(weight for weight, _ in paths)
        return least, set().union(*(counts for weight, counts in paths if weight == least))

    return shortest((0, 0), 0)[1]
