"""Score an English corrector on learners' sentences, on correct news, and on web text with few errors.

It reports GLEU on JFLEG, the share of correct news lines that change, and MaxMatch precision and recall on CWEB.
The dev sets get a row for each threshold. The test sets get the model's default, and the threshold with the best GLEU
on JFLEG's dev set. tools/fetch_gec.py downloads the corpora, and holds these sentences of CWEB out of training.
"""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import nmt
from nmt.formats.model_folder import load_spec
from nmt.formats.resolve import find_model
from nmt.io.m2 import AnnotatedSentence, read_m2
from nmt.metrics.gleu import gleu
from nmt.metrics.maxmatch import max_match
from nmt.text.correction.edits import apply_edits
from tools.bench.measure import DATA, NTREX, flag, print_table, processor, read_stripped
from tools.fetch_gec import CWEB_DEV, CWEB_TEST, first_column

THRESHOLDS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9)
FLAGS = [
    flag("model", help="a corrector's model folder"),
    flag("--precision", "auto"),
    flag("--lines", help="of each set, to try it out", type=int),
    flag("--rounds", 1),
]


class Evaluation:
    """Corrects each set once, with no threshold. Dropping edits afterwards gives the output at any other."""

    def __init__(self, args: Namespace, jfleg: str, news: list[str], cweb: dict[str, list[AnnotatedSentence]]) -> None:
        sources, *references = (
            read_stripped(DATA / f"jfleg/{jfleg}.{side}")[: args.lines]
            for side in ("src", "ref0", "ref1", "ref2", "ref3")
        )
        self._references = list(zip(*references, strict=True))
        self._gold = {part: sentences[: args.lines] for part, sentences in cweb.items()}
        with nmt.Translator.load(args.model, precision=args.precision) as model:

            def correct(lines: list[str], tokenized: bool | None) -> list[nmt.Hypothesis]:
                found = model.search(lines, min_confidence=0, tokenized=tokenized, rounds=args.rounds)
                return [best for (best,) in found]

            self._jfleg, self._news = correct(sources, True), correct(news[: args.lines], None)
            self._cweb = {part: correct([one.source for one in gold], True) for part, gold in self._gold.items()}

    def gleu(self, threshold: float) -> float:
        return gleu(outputs(self._jfleg, threshold), [one.source for one in self._jfleg], self._references).score

    def print(self, title: str, thresholds: Sequence[float]) -> None:
        parts = [f"CWEB-{part} {name}" for part in self._gold for name in ("precision", "recall")]
        print_table([f"{title}, min_confidence", "GLEU", "news lines changed", *parts], map(self._row, thresholds))

    def _row(self, threshold: float) -> list[str]:
        changed = sum(one.source != text for one, text in zip(self._news, outputs(self._news, threshold), strict=True))
        row = [f"{threshold:g}", f"{self.gleu(threshold):.2f}", f"{changed / len(self._news):.1%}"]
        for part, gold in self._gold.items():
            result = max_match(outputs(self._cweb[part], threshold), gold)
            row += [f"{result.precision:.1f} ({result.correct}/{result.proposed})", f"{result.recall:.1f}"]
        return row


def outputs(hypotheses: list[nmt.Hypothesis], threshold: float) -> list[str]:
    def passing(hypothesis: nmt.Hypothesis) -> Iterator[nmt.Edit]:
        return (edit for edit in hypothesis.known_edits or () if (edit.confidence or 0) >= threshold)

    return [apply_edits(one.source, passing(one)) for one in hypotheses]


def run(args: Namespace, work: Path) -> None:
    print(processor(), flush=True)
    default = load_spec(find_model(args.model)).usage.min_confidence
    cweb = {part: list(read_m2(str(DATA / f"cweb/{part}.dev.m2.gz"))) for part in CWEB_DEV}
    dev_parts = {part: cweb[part][-count:] for part, count in CWEB_DEV.items() if count}
    dev = Evaluation(args, "dev", first_column(DATA / "wmt-news/dev.tsv.gz")[::3], dev_parts)
    dev.print("dev", sorted({*THRESHOLDS, default}))
    test_parts = {part: sentences[:CWEB_TEST] for part, sentences in cweb.items()}
    test = Evaluation(args, "test", read_stripped(NTREX / "news.en"), test_parts)
    test.print("test", [default, max(THRESHOLDS, key=dev.gleu)])
