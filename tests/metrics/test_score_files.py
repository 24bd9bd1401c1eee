"""The forms of file that nmt-score and nmt-translate read in place of plain lines."""

import csv
import gzip
import json
import os
import threading
from pathlib import Path

import pytest
from helpers import UNSEEN, write_lines
from sacrebleu.metrics import BLEU

from nmt.io.m2 import annotate, format_m2

PAIRS = UNSEEN[:12]
SRC, REF = map(list, zip(*PAIRS, strict=True))
HYP = [line.rpartition(" ")[0] for line in REF]
EXPECTED = BLEU().corpus_score(HYP, [REF]).score


@pytest.fixture(autouse=True)
def files(run):
    for name, lines in {"src": SRC, "ref": REF, "hyp": HYP}.items():
        write_lines(Path(name), lines)
    for name in ("pairs.tsv", "pairs.txt"):
        write_lines(Path(name), map("\t".join, PAIRS))
    Path("PAIRS.TSV.gz").write_bytes(gzip.compress(Path("pairs.tsv").read_bytes()))
    write_lines(Path("ids.tsv"), [f"{n}\t{target}\t{source}" for n, (source, target) in enumerate(PAIRS)])
    write_lines(Path("pairs.jsonl"), [json.dumps({"source": source, "target": target}) for source, target in PAIRS])
    with Path("pairs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("target", "source"), *(pair[::-1] for pair in PAIRS)])
    write_lines(Path("gold"), [format_m2(annotate(source, [target])) for source, target in PAIRS])
    write_lines(Path("ours"), [json.dumps({"hypotheses": [{"text": line}, {"text": "worse"}]}) for line in HYP])


@pytest.fixture
def score(run):
    return lambda *options: json.loads(run("score", "format=json", *options))


TABLES = ["pairs.tsv", "PAIRS.TSV.gz", "pairs.csv", "pairs.jsonl", "ids.tsv columns=[3,2]"]
TABLES += ["pairs.txt input_format=table"]


@pytest.mark.slow
@pytest.mark.parametrize("table", TABLES)
def test_a_table_gives_the_references_and_the_sources(score, table):
    options = f"ref={table}".split()
    assert score("hyp=hyp", *options)["score"] == EXPECTED
    assert score("hyp=hyp", "metric=gleu", *options) == score("hyp=hyp", "metric=gleu", "ref=ref", "src=src")


def test_sources_may_come_from_a_table_or_m2(score):
    actual = [score("hyp=hyp", "metric=m2", "ref=ref", f"src={name}") for name in ("src", "pairs.tsv", "gold")]
    assert actual[0] == actual[1] == actual[2]


@pytest.mark.slow
def test_our_json_lines_give_their_best_hypotheses(score, run, trained):
    assert score("hyp=ours", "ref=ref")["score"] == EXPECTED
    options = [f"model={trained}", "input=src", "devices=cpu", "precision=fp32"]
    for more in ("output=text", "output=json format=jsonl nbest=2", "output=nbest nbest=2"):
        run("translate", *options, *more.split())
    assert score("hyp=json", "ref=ref") == score("hyp=text", "ref=ref")
    assert "nbest is an n-best list" in run("score", "hyp=nbest", "ref=ref", fails=True)


def test_m2_references_choose_maxmatch_and_serve_any_metric(score):
    assert score("hyp=hyp", "ref=gold") == score("hyp=hyp", "ref=ref", "src=src", "metric=m2")
    assert score("hyp=hyp", "ref=gold", "metric=bleu")["score"] == EXPECTED


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        (["S tím já nemohu souhlasit.", "S vámi půjdu kamkoli."], []),
        (["A dog\truns to the park.", "A cat sleeps on the mat.", "A man sings a song."], []),
        (["A dog\truns to the park."], []),
        *(
            ([first, "A cat sleeps on the mat.", "A man sings, and a dog runs."], [])
            for first in ('{"a": 1}', "Arabic, Chinese, and English.", "Source; target", "12\t0.1234\tmetres")
        ),
        (["S tím já nemohu souhlasit.", "S vámi ||| půjdu kamkoli."], []),
        (['{"a": "dog runs"}', "It was [-x-]{+y+} here."], ["input_format=text"]),
    ],
)
def test_plain_text_that_looks_like_something_else_stays_text(score, lines, options):
    write_lines(Path("plain"), lines)
    write_lines(Path("hyp"), [*lines[:-1], lines[-1] + " more"])
    assert (
        score("hyp=hyp", "ref=plain", *options)["score"]
        == BLEU().corpus_score(Path("hyp").read_text(encoding="utf-8").splitlines(), [lines]).score
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("hyp=hyp ref=pairs.txt", "input_format=table if it holds pairs, or input_format=text"),
        ("hyp=hyp ref=ids.tsv", "column 1 of ids.tsv holds only numbers"),
        ("hyp=hyp ref=ids.tsv columns=[0,1]", "counted from 1"),
        ("hyp=hyp ref=ref columns=[1,2]", "ref, line 1"),
        ("hyp=pairs.tsv ref=pairs.tsv", "pairs.tsv is a table"),
        ("hyp=pairs.txt ref=ref", "pairs.txt has columns"),
        ("hyp=pairs.jsonl ref=ref", "pairs.jsonl is a table"),
        ("hyp=hyp ref=commas.tsv", "if the file is CSV"),
        ("hyp=cr ref=cr", "CR alone"),
        ("hyp=gold ref=ref", "gold is M2"),
        ("hyp=diff ref=gold", "format=diff"),
        ("hyp=truncated ref=ref", "truncated, line 12 is not as format=jsonl writes it"),
    ],
)
def test_what_is_ambiguous_or_no_text_is_rejected_with_the_cause(run, options, message):
    write_lines(Path("diff"), [*HYP[1:], "She [-walk-]{+walks+} home ."])
    write_lines(Path("commas.tsv"), map(",".join, PAIRS))
    Path("cr").write_bytes("\r".join(HYP).encode())
    Path("truncated").write_bytes(Path("ours").read_bytes()[:-9])
    assert message in run("score", *options.split(), fails=True)


def test_one_program_may_fill_both_pipes(score):
    def write():
        with os.fdopen(ends[0], "w", 1) as one, os.fdopen(ends[1], "w", 1) as other:
            for _ in range(300):  # more than a pipe holds
                print(line, file=one)
                print(line, file=other)

    (hyp, ref), ends = zip(os.pipe(), os.pipe(), strict=True)
    line = "word " * 100
    threading.Thread(target=write, daemon=True).start()
    assert score(f"hyp=/dev/fd/{hyp}", f"ref=/dev/fd/{ref}")["score"] == 100
    os.close(hyp)
    os.close(ref)


@pytest.fixture
def translate(run, trained):
    return lambda *options, **kw: run("translate", f"model={trained}", "devices=cpu", "precision=fp32", *options, **kw)


@pytest.mark.slow
@pytest.mark.parametrize("table", TABLES)
def test_a_tables_sources_are_translated_and_its_pairs_scored(translate, translator, table):
    name, *options = table.split()
    assert translate(f"input={name}", *options).splitlines() == translator.translate(SRC)
    assert translate(f"input={name}", f"target={name}", *options) == translate("input=src", "target=ref")


@pytest.mark.parametrize(("options", "warnings"), [("input=pairs.txt", 1), ("input=pairs.tsv input_format=text", 0)])
def test_sentences_with_tabs_are_translated_whole(translate, translator, caplog, options, warnings):
    assert translate(*options.split()).splitlines() == translator.translate(list(map("\t".join, PAIRS)))
    assert caplog.text.count("looks like a table") == warnings


def test_sentences_under_a_tables_name(translate):
    for name in ("one.tsv", "one.csv"):
        write_lines(Path(name), SRC)
    assert translate("input=one.tsv") == translate("input=src")
    assert "input_format=text" in translate("input=one.csv", fails=True)
