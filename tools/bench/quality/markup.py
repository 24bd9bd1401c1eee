"""Measure where inline tags land, on EU documents with XLIFF tags (Hanneman and Dinu, 2020).

dev-glossary  The reference without its tags is forced. A tag is exact if it encloses the same characters as there.
dev-eurlex    Free translation. A line is sound if it parses as XML and has all its source's tags. BLEU is without
              tags, and is compared with that of translating the plain text, as is the speed.
"""

import re
from argparse import Namespace
from collections import Counter
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import ParseError, fromstring

from sacrebleu import corpus_bleu

import nmt
from tools.bench.measure import DATA, REPEATS, flag, median_rates, per_second, print_table, processor, read_aligned

_TAG = re.compile(r"</?(?:g|x|bx|ex)\b[^<>]*>")
FLAGS = [
    flag("model", "google-t5/t5-small", "an English-German model", nargs="?"),
    flag("--source-prefix", "translate English to German: "),
    flag("--precision", "auto"),
    REPEATS,
]


def without_tags(line: str) -> str:
    return _TAG.sub("", line)


def tagged_ranges(line: str) -> dict[str, tuple[int, int]]:
    """What each start tag encloses, counted in visible characters, since a model may change the spacing."""
    ranges, opened = {}, []
    for tag in _TAG.finditer(line):
        offset = len("".join(without_tags(line[: tag.start()]).split()))
        if tag[0].startswith("<g"):
            opened.append((tag[0], offset))
        elif tag[0] == "</g>" and opened:
            name, start = opened.pop()
            ranges[name] = start, offset
    return ranges


def is_sound(source: str, output: str) -> bool:
    try:
        fromstring(f"<line>{''.join(_TAG.findall(output))}</line>")
    except ParseError:
        return False
    return Counter(_TAG.findall(source)) == Counter(_TAG.findall(output))


def run(args: Namespace, work: Path) -> None:
    translator = nmt.Translator.load(args.model, precision=args.precision)
    (terms, term_references), (sources, references) = (
        map(list, zip(*read_aligned([f"{DATA}/markup/{name}.{side}" for side in ("en", "de")]), strict=True))
        for name in ("dev-glossary", "dev-eurlex")
    )
    print(processor())
    options, exact, total = {"source_prefix": args.source_prefix, "split_sentences": False}, 0, 0
    for source, reference in zip(terms, term_references, strict=True):
        expected = tagged_ranges(reference)
        try:
            (output,) = translator.translate([source], target_prefix=without_tags(reference), beam=1, **options)
        except nmt.UserError:  # the vocabulary cannot write this reference, so its tags count as missed
            output = ""
        exact, total = exact + len(tagged_ranges(output).items() & expected.items()), total + len(expected)
    print(f"dev-glossary: {exact} of {total} tags are exact ({exact / total:.1%}).")

    inputs, outputs = {"plain": list(map(without_tags, sources)), "tagged": sources}, {}

    def translate(name: str) -> int:
        outputs[name] = translator.translate(inputs[name], source_prefix=args.source_prefix)
        return len(sources)

    rates = median_rates({name: per_second(partial(translate, name)) for name in inputs}, args.repeats)
    rows = []
    for name, lines in outputs.items():
        bleu = corpus_bleu(list(map(without_tags, lines)), [list(map(without_tags, references))]).score
        sound = sum(map(is_sound, inputs[name], lines))
        rows.append([name, f"{sound} of {len(lines)}", f"{bleu:.2f}", f"{rates[name] / rates['plain']:.0%}"])
    print_table(["dev-eurlex", "sound lines", "BLEU", "speed"], rows)
