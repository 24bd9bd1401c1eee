"""Correcting the corrections, until nothing changes."""

from collections.abc import Callable
from dataclasses import replace

from nmt.decode.hypotheses import Hypothesis

Results = list[list[Hypothesis]]  # for each line of a window


def correct_again(
    first: Results, search: Callable[[list[str]], Results], rounds: int, tag_of: Callable[[str], str]
) -> Results:
    """A line is settled when a round gives a text that it has had before. It keeps the round before that one."""
    results = list(first)
    changing = {row: {best.source, best.text} for row, (best, *_) in enumerate(first) if best.text != best.source}
    for _ in range(rounds - 1):
        if not changing:
            break
        lines = [tag_of(first[row][0].source) + results[row][0].text for row in changing]
        for row, hypotheses in zip(list(changing), search(lines), strict=True):
            if hypotheses[0].text in changing[row]:
                del changing[row]
            else:
                changing[row].add(hypotheses[0].text)
                results[row] = [replace(one, source=first[row][0].source) for one in hypotheses]
    return results
