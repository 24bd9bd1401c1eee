"""Measure how often models copy placeholders and long numbers, which is what copy augmentation teaches.

It inserts them at several kinds of position in Multi30k's validation sentences, and translates those with raw=true,
in int8 at beam 4. A sentence counts if each of them comes back exactly once. BLEU is on the unchanged sentences.
"""

import random
import re
from argparse import Namespace
from collections import defaultdict
from itertools import count
from pathlib import Path

from sacrebleu import corpus_bleu

import nmt
from nmt.text.protected import placeholder
from tools.bench.measure import MULTI30K, flag, print_table

# These rules are independent of the word alignment that inserts placeholders in training.
_NOUN = re.compile(r"(?:(?<=\b[Aa] )|(?<=\bthe ))[a-z]+(?= (?:in|on|with|is|and|of|at)\b|[.,])")
_PERSON = re.compile(r"^A (?:man|woman|boy|girl)\b")
_COPIED = re.compile(r"X\d+|\d{4,}")
FLAGS = [flag("models", help="English-German models", nargs="+")]


def numbered(line: str) -> str:
    numbers = count(1)
    return re.sub("@", lambda _: placeholder(next(numbers)), line)


def cases(lines: list[str]) -> dict[str, list[str]]:
    found, rng = defaultdict(list), random.Random(0)
    for line in lines:
        if nouns := list(_NOUN.finditer(line)):
            noun = rng.choice(nouns)
            before, word, after = line[: noun.start()], noun[0], line[noun.end() :]
            found["for a noun"].append(f"{before}@{after}")
            found["around a noun"].append(f"{before}@ {word} @{after}")
            found["after a noun"].append(f"{before}{word} @{after}")
            found["a number"].append(f"{before}{word} number {rng.randrange(1000, 100_000)}{after}")
        if len(nouns) > 1:
            found["for several nouns"].append(_NOUN.sub("@", line))
        if _PERSON.match(line):
            found["for a name"].append(_PERSON.sub("@", line))
        found["at the end"].append(f"{line} @")
    return {name: [numbered(line) for line in own] for name, own in found.items()}


def run(args: Namespace, work: Path) -> None:
    sources, references = ((MULTI30K / f"val.{side}").read_text("utf-8").splitlines() for side in ("en", "de"))
    for model in args.models:
        with nmt.Translator.load(model, devices="cpu", precision="int8") as translator:
            print(f"{model}: BLEU {corpus_bleu(translator.translate(sources, raw=True), [references]).score:.2f}")
            rows = []
            for name, lines in cases(sources).items():
                pairs = zip(lines, translator.translate(lines, raw=True), strict=True)
                copied = sum(sorted(_COPIED.findall(one)) == sorted(_COPIED.findall(other)) for one, other in pairs)
                rows.append([name, len(lines), f"{copied / len(lines):.0%}"])
        print_table(["inserted", "sentences", "all copied"], rows)
