"""Comparing groups of runs, against scipy and by simulation."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import write_lines
from sacrebleu.metrics import BLEU
from scipy.stats import ttest_ind

import nmt
from nmt.metrics.config import METRICS
from nmt.metrics.significance.groups import welch_test


def damaged(fraction, seed):
    rng = random.Random(seed)
    return [" ".join("x" if rng.random() < fraction else word for word in line.split()) for line in REF]


REF = [" ".join(f"w{n}" for n in random.Random(seed).sample(range(99), 9)) for seed in range(10)]
SRC = damaged(0.5, 99)
RUNS = {"base": [damaged(0.3, seed) for seed in range(4)], "idea": [damaged(0.15, seed) for seed in range(4, 7)]}
GROUPS = ["groups.base.hyp=runs/base,seed=*/out", "groups.idea.hyp=runs/idea*/out"]


@pytest.fixture(autouse=True)
def files(run):
    write_lines(Path("ref"), REF)
    write_lines(Path("src"), SRC)
    for name, outputs in RUNS.items():
        for seed, lines in enumerate(outputs):
            (folder := Path(f"runs/{name},seed={seed}")).mkdir(parents=True)  # as a sweep names it
            write_lines(folder / "out", lines)


def test_p_values_equal_scipys():
    rng = np.random.default_rng(0)
    for _ in range(200):
        sizes, spread, shift = rng.choice([2, 2, 3, 4, 5, 30], 2), *10 ** rng.uniform(-3, 2, 2)
        first, second = rng.normal(30, 1, sizes[0]).tolist(), rng.normal(30 + shift, spread, sizes[1]).tolist()
        assert welch_test(first, second) == pytest.approx(
            ttest_ind(first, second, equal_var=False).pvalue, rel=1e-6, abs=0
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "spread", "limit"), [((2, 2), 1, 0.05), ((3, 3), 1, 0.05), ((5, 5), 3, 0.07), ((2, 5), 1, 0.09)]
)
def test_equally_good_groups_seldom_differ(sizes, spread, limit):
    rng = np.random.default_rng(0)
    firsts, seconds = rng.normal(30, 1, (2000, sizes[0])).tolist(), rng.normal(30, spread, (2000, sizes[1])).tolist()
    assert 0.01 < np.mean(np.array(list(map(welch_test, firsts, seconds))) < 0.05) < limit


def test_the_table_has_means_deviations_and_the_named_test(run):
    base, idea = ([BLEU().corpus_score(lines, [REF]).score for lines in RUNS[name]] for name in RUNS)
    lines = [" ".join(line.split()) for line in run("score", "ref=ref", *GROUPS).splitlines()]
    p_value, difference = ttest_ind(base, idea, equal_var=False).pvalue, np.mean(idea) - np.mean(base)
    assert lines[:3] == [
        "group runs BLEU std difference p-value",
        f"base 4 {np.mean(base):.2f} {np.std(base, ddof=1):.2f} baseline",
        f"runs/base,seed=0/out {base[0]:.2f}",
    ]
    assert lines[6] == f"idea 3 {np.mean(idea):.2f} {np.std(idea, ddof=1):.2f} {difference:+.2f} {p_value:.4f}"
    assert "Welch's t-test" in lines[-2] and lines[-1].startswith("BLEU|nrefs:1|case:mixed")


@pytest.mark.parametrize("metric", METRICS)
def test_each_metric_is_compared_alike_by_the_command_and_in_python(run, metric):
    base, idea = ([nmt.score(one, REF, sources=SRC, metric=metric)[metric] for one in RUNS[name]] for name in RUNS)
    printed = json.loads(run("score", "ref=ref", "src=src", f"metric={metric}", "format=json", *GROUPS))
    scores = nmt.score({"base": RUNS["base"], "idea": "runs/idea*/out"}, REF, sources=SRC, metric=metric)
    assert printed["test"] == "Welch's t-test" and printed["signature"] == scores.signatures[metric]
    for first, second in (printed["groups"], scores[metric].values()):
        assert [one["score"] for one in first["runs"] + second["runs"]] == base + idea
        assert (first["name"], first["difference"], first["p_value"]) == ("base", None, None)
        assert (second["mean"], second["std"]) == pytest.approx((np.mean(idea), np.std(idea, ddof=1)))
        assert second["p_value"] == pytest.approx(ttest_ind(base, idea, equal_var=False).pvalue)


def test_the_first_group_is_the_baseline_and_a_list_may_mix_files_and_globs(run):
    write_lines(Path("[a]"), SRC)
    groups = ["groups.z.hyp=['[a]','runs/**/idea,seed=[01]/out']", GROUPS[0]]
    first, second = json.loads(run("score", "ref=ref", "format=json", *groups))["groups"]
    assert [one["hyp"] for one in first["runs"]] == ["[a]", "runs/idea,seed=0/out", "runs/idea,seed=1/out"]
    assert second["difference"] == second["mean"] - first["mean"]


def test_one_group_alone_gets_its_mean_and_deviation(run):
    assert run("score", "ref=ref", GROUPS[0]).splitlines()[0].split() == ["group", "runs", "BLEU", "std"]


@pytest.mark.parametrize(
    ("base", "idea", "warning"),
    [
        (RUNS["base"][:1], RUNS["idea"], "base has one run"),
        (RUNS["base"], RUNS["idea"][0], "idea has one run"),
        (RUNS["base"], [*RUNS["idea"], RUNS["idea"][0]], "are identical"),
        ([["y"] * 10, ["z"] * 10], [REF, [f"{line} " for line in REF]], "varies in neither"),
    ],
)
def test_there_is_no_p_value_without_a_measure_of_the_variance(caplog, base, idea, warning):
    scores = nmt.score({"base": base, "idea": idea}, REF)
    assert scores["bleu"]["idea"]["p_value"] is None and scores["bleu"]["idea"]["difference"] > 0
    assert "n/a\n" in str(scores) and warning in caplog.text
    json.dumps(scores, allow_nan=False)


def test_groups_that_do_not_vary():
    assert welch_test([0.1] * 3, [0.1] * 2) == 1
    assert welch_test([0.0] * 3, [1.0, 2.0, 3.0]) == pytest.approx(
        ttest_ind([0] * 3, [1, 2, 3], equal_var=False).pvalue
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["groups.all.hyp=runs/*/out"], "is in both base and all"),
        (["groups.a.hyp=[src,link]"], "link is twice in the group a"),
        (["groups.a.hyp=runs/absent*/out"], "no file matches runs/absent*/out"),
        (["groups.a.hyp=[]"], "has no runs"),
        (["groups.a=src"], "groups.NAME."),
        (["hyp=src"], "groups take the place of hyp"),
        (["paired_test=randomization"], "groups get Welch's t-test"),
        (["sentence_level=true"], "one output"),
    ],
)
def test_what_cannot_be_compared_is_rejected(run, arguments, message):
    Path("link").symlink_to("src")
    assert message in run("score", "ref=ref", GROUPS[0], *arguments, fails=True)


def test_a_glob_in_hyp_points_to_groups(run):
    assert "groups.NAME.hyp" in run("score", "ref=ref", "hyp=[runs/base*/out,runs/idea*/out]", fails=True)
