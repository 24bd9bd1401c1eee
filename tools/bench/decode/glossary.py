"""Measure what a glossary of 200 terms does to speed and BLEU on Multi30k, and whether every term appears.

Three glossaries are mined from the test set's references. The method was tuned on val.
  consistent  the most frequent words that have one translation in all their references
  common      the most frequent that have one in 80% of them, so it is sometimes wrong; it includes "and" and "with"
  invented    the same, with each noun spelled backwards, so that no model expects it

The time includes building the glossary. A sentence with a term is aligned after the search, which costs most with a
small model on a fast CPU. A term counts as present also with the capital that it gets at the start of a sentence.
"""

import re
from argparse import Namespace
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

from sacrebleu import corpus_bleu

import nmt
from tools.bench.measure import MULTI30K, REPEATS, flag, median_rates, per_second, print_table, processor, read_aligned

_TERMS = 200
_WORD = re.compile(r"[^\W\d_]{3,}")
FLAGS = [
    flag("model", help="an English-German model"),
    flag("--source-prefix", ""),
    flag("--precision", "auto"),
    flag("--set", "test_2016_flickr"),
    flag("--beam", 4),
    REPEATS,
]


def mine_terms(pairs: list[tuple[str, ...]], training: list[tuple[str, ...]], fraction: float) -> dict[str, str]:
    """The most frequent source words of `pairs` that have one translation in this fraction of their references.

    A word and its translation are each other's best match by the Dice coefficient, which also counts `training`.
    """

    def words(pair: tuple[str, ...]) -> tuple[set[str], set[str]]:
        return set(_WORD.findall(pair[0].lower())), set(_WORD.findall(pair[1]))

    test, everything = list(map(words, pairs)), list(map(words, pairs + training))
    sources, targets = (Counter(word for pair in everything for word in pair[side]) for side in (0, 1))
    joint, joint_in_test = (Counter(both for pair in part for both in product(*pair)) for part in (everything, test))
    dice = {both: 2 * joint[both] / (sources[both[0]] + targets[both[1]]) for both in sorted(joint_in_test)}
    best = {source: target for source, target in sorted(dice, key=dice.__getitem__) if dice[source, target] > 0.2}
    back = {target: source for source, target in sorted(dice, key=dice.__getitem__)}
    best = {source: target for source, target in best.items() if back[target] == source}
    counts = Counter(word for source, _ in test for word in sorted(source))
    kept = [word for word, count in counts.most_common() if joint_in_test[word, best.get(word, "")] >= fraction * count]
    return {word: best[word] for word in kept[:_TERMS]}


def count_terms(terms: dict[str, str], sources: list[str], outputs: list[nmt.Hypothesis]) -> tuple[int, int]:
    """How many terms appear as whole words, and how many are required."""
    appear = [
        not {terms[word], terms[word].capitalize()}.isdisjoint(re.findall(r"\w+", output.text))
        for source, output in zip(sources, outputs, strict=True)
        for word in set(re.findall(r"\w+", source.lower())) & terms.keys()
    ]
    return sum(appear), len(appear)


def run(args: Namespace, work: Path) -> None:
    pairs, training = (
        read_aligned([f"{MULTI30K / name}.{side}" for side in ("en", "de")]) for name in (args.set, "train")
    )
    sources, references = map(list, zip(*pairs, strict=True))
    consistent, common = (mine_terms(pairs, training, fraction) for fraction in (1.0, 0.8))
    nouns = {source: target for source, target in common.items() if target.istitle()}
    invented = common | {source: target[::-1].capitalize() for source, target in nouns.items()}
    glossaries = {"none": None, "consistent": consistent, "common": common, "invented": invented}
    translator, outputs = nmt.Translator.load(args.model, precision=args.precision), {}

    def search(name: str) -> int:
        found = translator.search(sources, glossary=glossaries[name], beam=args.beam, source_prefix=args.source_prefix)
        outputs[name] = [best for best, *_ in found]
        return len(sources)

    print(f"{processor()}; {len(consistent)} terms, {len(sources)} sentences")
    rates = median_rates({name: per_second(partial(search, name)) for name in glossaries}, args.repeats)
    rows = []
    for name, glossary in glossaries.items():
        present, required = count_terms(glossary or {}, sources, outputs[name])
        unforced, _ = count_terms(glossary or {}, sources, outputs["none"])
        bleu = corpus_bleu([best.text for best in outputs[name]], [references]).score
        speeds = f"{rates[name]:,.0f}", f"{rates[name] / rates['none']:.0%}"
        rows.append([name, required, unforced, present, f"{bleu:.1f}", *speeds])
    counts = ["terms required", "appear without it", "appear"]
    print_table(["glossary", *counts, "BLEU", "sentences/s", "ratio"], rows)
    kept, replaced = count_terms(nouns, sources, outputs["invented"])
    print(f"The real noun also appears for {kept} of {replaced} invented ones.")
