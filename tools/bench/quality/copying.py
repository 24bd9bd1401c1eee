"""How often models copy the stand-ins and long numbers that are put into Multi30k's validation sentences."""

import argparse
import random
import re
from collections import defaultdict
from itertools import count

from sacrebleu import corpus_bleu

import nmt
from nmt.text.protected import placeholder
from tools.bench.measure import MULTI30K

# These rules know nothing of the alignment that places stand-ins in training.
_NOUN = re.compile(r"(?:(?<=\b[Aa] )|(?<=\bthe ))[a-z]+(?= (?:in|on|with|is|and|of|at)\b|[.,])")
_PERSON = re.compile(r"^A (?:man|woman|boy|girl)\b")
_COPIED = re.compile(r"X\d+|\d{4,}")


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="English to German")
    sources, references = ((MULTI30K / f"val.{side}").read_text("utf-8").splitlines() for side in ("en", "de"))
    for model in parser.parse_args().models:
        with nmt.Translator.load(model, devices="cpu", precision="int8") as translator:
            print(f"{model}: BLEU {corpus_bleu(translator.translate(sources, raw=True), [references]).score:.2f}")
            for name, lines in cases(sources).items():
                pairs = zip(lines, translator.translate(lines, raw=True), strict=True)
                whole = sum(sorted(_COPIED.findall(one)) == sorted(_COPIED.findall(other)) for one, other in pairs)
                print(f"  {name}: all come back once in {whole / len(lines):.0%} of {len(lines)} sentences")


if __name__ == "__main__":
    main()
