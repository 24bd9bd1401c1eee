"""What the text layer does to BLEU and speed, and whether the placeholders of real interface strings survive.

--catalogue needs polib, which is no dependency of nmt: `pip install polib`.
"""

import argparse
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import sacrebleu

import nmt
from nmt.io.lines import read_aligned
from tools.bench.measure import print_table, processor, take_turns

_LINES_JOINED, _STRINGS = 4, 200
_PLACEHOLDER = re.compile(r"%(?:\(\w+\)|\d\$)?[-#0]?[\d.*]*[lz]*[a-zA-Z]|\$?\{[\w!:.]*\}")  # apart from nmt's own

Search = Callable[..., list[nmt.Hypothesis]]


def joined(lines: Sequence[str]) -> list[str]:
    return [" ".join(lines[start : start + _LINES_JOINED]) for start in range(0, len(lines), _LINES_JOINED)]


def bleu(outputs: Sequence[str], references: Sequence[str], lowercase: bool = False) -> str:
    return f"{sacrebleu.corpus_bleu(outputs, [references], lowercase=lowercase).score:.2f}"


def compare(search: Search, sources: Sequence[str], references: Sequence[str]) -> None:
    rows = []
    for raw in (False, True):
        single, together, capitals = (
            [best.text for best in search(lines, raw=raw)]
            for lines in (sources, joined(sources), [line.upper() for line in sources])
        )
        scores = [
            bleu(single, references),
            *(bleu(outputs, joined(references)) for outputs in (joined(single), together)),
            *(bleu(outputs, references, lowercase=True) for outputs in (single, capitals)),
        ]
        rows.append([f"raw={raw}".lower(), *scores])
    print_table(["BLEU", "a sentence a line", "joined afterwards", "four a line", "lower-cased", "in capitals"], rows)


def count_placeholders(search: Search, path: str) -> None:
    """Of the catalogue's first strings that have any, and that are one line."""
    texts = dict.fromkeys(entry.msgid.strip() for entry in import_module("polib").pofile(path))
    sources = [text for text in texts if _PLACEHOLDER.search(text) and "\n" not in text][:_STRINGS]
    wanted, rows = [Counter(_PLACEHOLDER.findall(source)) for source in sources], []
    for raw in (False, True):
        found = search(sources, raw=raw)
        intact = sum(own == Counter(_PLACEHOLDER.findall(best.text)) for own, best in zip(wanted, found, strict=True))
        warnings = Counter(warning for best in found for warning in best.warnings)
        rows.append([f"raw={raw}".lower(), str(intact), str(dict(warnings))])
    print(f"{len(sources)} strings, with {sum(one.total() for one in wanted)} placeholders")
    print_table(["", "strings with each placeholder once", "warnings"], rows)


def lines_a_second(search: Search, lines: Sequence[str], raw: bool, turn: int) -> float:
    started = time.perf_counter()
    search(lines, raw=raw)
    return len(lines) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--source-prefix", default="")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--pairs", nargs=2, metavar=("SOURCES", "REFERENCES"), help="one sentence a line")
    parser.add_argument("--catalogue", help="a .po file")
    parser.add_argument("--speed", metavar="SOURCES", help="time this file with the layer and without")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    translator = nmt.Translator.load(arguments.model, precision=arguments.precision)

    def search(lines: Sequence[str], raw: bool) -> list[nmt.Hypothesis]:
        return [best for (best,) in translator.search(lines, source_prefix=arguments.source_prefix, raw=raw)]

    if arguments.pairs:
        compare(search, *zip(*read_aligned(arguments.pairs), strict=True))
    if arguments.catalogue:
        count_placeholders(search, arguments.catalogue)
    if arguments.speed:
        lines = [line for (line,) in read_aligned([arguments.speed])]
        print(f"{processor()}; lines/s", flush=True)
        systems = {f"raw={raw}".lower(): partial(lines_a_second, search, lines, raw) for raw in (False, True)}
        take_turns(systems, arguments.turns)


if __name__ == "__main__":
    main()
