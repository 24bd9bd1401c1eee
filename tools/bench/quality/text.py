"""Compare nmt's pre- and post-processing with raw=true, at beam 4. Each of three flags selects a test.

--pairs scores BLEU with one sentence per line, with four per line, and in capitals. The ceiling for four per line is
the single sentences' outputs joined afterwards, and the ceiling for capitals is ordinary text scored in lower case.

--catalogue translates a .po file's first 200 strings with placeholders, and counts those that keep each exactly once.
It needs `pip install polib`. The manual's figures are from sphinx/locale/de/LC_MESSAGES/sphinx.po of Sphinx 9.0.4.

--speed times a file both ways.
"""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

import sacrebleu

import nmt
from tools.bench.measure import flag, median_rates, per_second, print_rates, print_table, processor, read_aligned

_LINES_JOINED, _STRINGS = 4, 200
_PLACEHOLDER = re.compile(r"%(?:\(\w+\)|\d\$)?[-#0]?[\d.*]*[lz]*[a-zA-Z]|\$?\{[\w!:.]*\}")  # independent of nmt's

Search = Callable[..., list[nmt.Hypothesis]]
FLAGS = [
    flag("model"),
    flag("--source-prefix", ""),
    flag("--precision", "int8"),
    flag("--pairs", help="one sentence per line", nargs=2, metavar=("SOURCES", "REFERENCES")),
    flag("--catalogue", help="a .po file"),
    flag("--speed", metavar="SOURCES"),
    flag("--repeats", 5),
]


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
    print_table(["BLEU", "one per line", "joined afterwards", "four per line", "lower-cased", "in capitals"], rows)


def count_placeholders(search: Search, path: str) -> None:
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


def run(args: Namespace, work: Path) -> None:
    translator = nmt.Translator.load(args.model, precision=args.precision)

    def search(lines: Sequence[str], raw: bool) -> list[nmt.Hypothesis]:
        return [best for (best,) in translator.search(lines, source_prefix=args.source_prefix, raw=raw)]

    if args.pairs:
        compare(search, *zip(*read_aligned(args.pairs), strict=True))
    if args.catalogue:
        count_placeholders(search, args.catalogue)
    if args.speed:
        lines = [line for (line,) in read_aligned([args.speed])]
        print(f"{processor()}; lines/s", flush=True)
        default, raw = per_second(lambda: len(search(lines, False))), per_second(lambda: len(search(lines, True)))
        rates = median_rates({"raw=false": default, "raw=true": raw}, args.repeats)
        print_rates(rates, rates["raw=true"], "lines/s")
