"""Compare nmt's error types with ERRANT's, on the gold edits in CWEB's M2 files. It needs no model.

Each gold edit is classified in its sentence. The rules were developed on CWEB-G, so CWEB-S is the test.
"""

from argparse import Namespace
from collections import Counter
from pathlib import Path

from nmt.io.m2 import classify_edit, read_m2
from tools.bench.measure import DATA, flag, print_table

COARSE = {name: name for name in ("DET", "PREP", "PUNCT", "SPELL", "ORTH", "NOUN:NUM", "WO")}
COARSE |= {f"VERB:{name}": "verb forms" for name in ("FORM", "INFL", "SVA", "TENSE")}
FLAGS = [flag("files", [str(DATA / f"cweb/{part}.dev.m2.gz") for part in "GS"], "M2 with ERRANT's types")]


def run(args: Namespace, work: Path) -> None:
    for path in args.files:
        total, coarse, exact = Counter[str](), Counter[str](), Counter[str]()
        for sentence in read_m2(path):
            for edit in (edit for edits in sentence.annotators for edit in edits if not edit.is_detection_only):
                ours = classify_edit(edit, sentence.source.split(), is_english=True)
                group = COARSE.get(edit.type, "the rest")
                for name in (group, "all"):
                    total[name] += 1
                    coarse[name] += COARSE.get(ours, "the rest") == group
                    exact[name] += ours == edit.type
        rows = ([name, n, f"{coarse[name] / n:.1%}", f"{exact[name] / n:.1%}"] for name, n in total.most_common())
        print_table([Path(path).name, "edits", "same group", "same type"], rows)
