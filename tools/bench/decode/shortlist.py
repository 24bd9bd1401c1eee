"""Time a model with and without a shortlist, and score both.

The shortlist is learnt from --corpus: from the model's own greedy translations of its sources, or with --references,
from its pairs. The test is NTREX (Federmann et al., 2022), timed from text to text in one process, after a warm-up.
"""

from argparse import Namespace
from pathlib import Path

import nmt
from nmt.io.lines import read_lines
from nmt.io.pairs import parse_pairs
from tools.bench.measure import (
    DATA,
    NTREX,
    REPEATS,
    flag,
    median_rates,
    print_table,
    processor,
    read_stripped,
    search_rate,
)

FLAGS = [
    flag("--model", "google-t5/t5-small"),
    flag("--prefix", "translate English to German: "),
    flag("--corpus", DATA / "wmt-news" / "train.tsv.gz"),
    flag("--references", None, "learn from the corpus's targets", action="store_true"),
    flag("--shortlist", None, "a shortlist to use instead of learning one"),
    flag("--source", NTREX / "news.en"),
    flag("--target", NTREX / "news.de"),
    flag("--timed-lines", 512, "the first lines, which are timed. All are scored"),
    flag("--beams", [4, 1]),
    flag("--precision", "int8"),
    REPEATS,
]


def run(args: Namespace, work: Path) -> None:
    translator = nmt.Translator.load(args.model, devices="cpu", precision=args.precision)
    if not (shortlist := args.shortlist):
        sources, targets = zip(*parse_pairs(read_lines(str(args.corpus)), str(args.corpus), None, ""), strict=True)
        given, shortlist = targets if args.references else None, work / "shortlist"
        translator.learn_shortlist(shortlist, sources, given, beam=1, source_prefix=args.prefix)
    lines, references, rows = read_stripped(args.source), read_stripped(args.target), []
    for beam in args.beams:
        systems = {name: {"beam": beam, "source_prefix": args.prefix} for name in ("whole", "shortlist")}
        systems["shortlist"]["shortlist"] = shortlist
        scores = [nmt.score(translator.translate(lines, **one), references)["bleu"] for one in systems.values()]
        timers = {name: search_rate(translator, lines[: args.timed_lines], **one) for name, one in systems.items()}
        before, after = median_rates(timers, args.repeats).values()
        rows.append(
            [beam, f"{after:,.0f}", f"{before:,.0f}", f"{after / before:.2f}", "{1:.2f}/{0:.2f}".format(*scores)]
        )
    print(f"{processor()}; {args.precision}; target tokens/s")
    print_table(["beam", "with a shortlist", "without", "ratio", "BLEU (with/without)"], rows)
