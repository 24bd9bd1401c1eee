"""What a glossary of 200 terms does to speed and BLEU on Multi30k, and whether every term appears."""

import argparse
import re
import time
from collections import Counter
from functools import partial
from itertools import product

import sacrebleu

import nmt
from nmt.io.lines import read_aligned
from tools.bench.measure import MULTI30K, print_table, processor, take_turns

_TERMS = 200
_WORD = re.compile(r"[^\W\d_]{3,}")


def mine_terms(pairs: list[tuple[str, ...]], background: list[tuple[str, ...]], share: float) -> dict[str, str]:
    """The commonest source words of `pairs` that have one translation in this share of their references.

    A word and its translation have each other's best Dice coefficient, with the `background` counted too.
    """

    def words(pair: tuple[str, ...]) -> tuple[set[str], set[str]]:
        return set(_WORD.findall(pair[0].lower())), set(_WORD.findall(pair[1]))

    own, everything = list(map(words, pairs)), list(map(words, pairs + background))
    sources, targets = (Counter(word for pair in everything for word in pair[side]) for side in (0, 1))
    together, together_here = (Counter(both for pair in part for both in product(*pair)) for part in (everything, own))
    dice = {both: 2 * together[both] / (sources[both[0]] + targets[both[1]]) for both in sorted(together_here)}
    best = {source: target for source, target in sorted(dice, key=dice.__getitem__) if dice[source, target] > 0.2}
    back = {target: source for source, target in sorted(dice, key=dice.__getitem__)}
    best = {source: target for source, target in best.items() if back[target] == source}
    counts = Counter(word for source, _ in own for word in sorted(source))
    kept = [word for word, count in counts.most_common() if together_here[word, best.get(word, "")] >= share * count]
    return {word: best[word] for word in kept[:_TERMS]}


def invented(terms: dict[str, str]) -> dict[str, str]:
    """The same nouns, spelt backwards: words that no model expects."""
    return {source: target[::-1].capitalize() if target.istitle() else target for source, target in terms.items()}


def count_terms(terms: dict[str, str], sources: list[str], outputs: list[str]) -> tuple[int, int]:
    """How many appear as whole words, of how many required."""
    appear = [
        terms[word] in re.findall(r"\w+", output)
        for source, output in zip(sources, outputs, strict=True)
        for word in set(re.findall(r"\w+", source.lower())) & terms.keys()
    ]
    return sum(appear), len(appear)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--source-prefix", default="")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--set", default="test_2016_flickr")
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    pairs, background = (
        list(read_aligned([f"{MULTI30K / name}.{side}" for side in ("en", "de")])) for name in (arguments.set, "train")
    )
    sources, references = map(list, zip(*pairs, strict=True))
    terms, common = (mine_terms(pairs, background, share) for share in (1.0, 0.8))
    glossaries = {"none": None, "consistent": terms, "common": common, "invented": invented(common)}
    translator, outputs = nmt.Translator.load(arguments.model, precision=arguments.precision), {}

    def measure(name: str, turn: int) -> float:
        keys, started = {"beam": arguments.beam, "source_prefix": arguments.source_prefix}, time.perf_counter()
        outputs[name] = [best for best, *_ in translator.search(sources, glossary=glossaries[name], **keys)]
        return sum(len(best.tokens) for best in outputs[name]) / (time.perf_counter() - started)

    print(f"{processor()}; {len(terms)} terms, in {len(sources)} sentences")
    rates = take_turns({name: partial(measure, name) for name in glossaries}, arguments.turns)
    seconds = {name: sum(len(best.tokens) for best in outputs[name]) / rate for name, rate in rates.items()}
    rows = []
    for name, glossary in glossaries.items():
        texts = [best.text for best in outputs[name]]
        present, required = count_terms(glossary or {}, sources, texts)
        unasked, _ = count_terms(glossary or {}, sources, [best.text for best in outputs["none"]])
        counts, bleu = (required, unasked, present), sacrebleu.corpus_bleu(texts, [references]).score
        ratios = (f"{rates[name] / rates['none']:.0%}", f"{seconds['none'] / seconds[name]:.0%}")
        rows.append([name, *map("{:,}".format, counts), f"{bleu:.1f}", f"{rates[name]:,.0f}", *ratios])
    print_table(["glossary", "required", "appear unasked", "appear", "BLEU", "tokens/s", "ratio", "in time"], rows)
    nouns = {source: target for source, target in common.items() if target.istitle()}
    kept, replaced = count_terms(nouns, sources, [best.text for best in outputs["invented"]])
    print(f"The real noun stays beside {kept} of {replaced} invented ones.")


if __name__ == "__main__":
    main()
