import json
import os
import random
from functools import partial
from itertools import product
from pathlib import Path

import composing
import numpy as np
import pytest
from helpers import command, write_lines
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.significance import PairedTest

from nmt.errors import UserError
from nmt.io.m2 import annotate, format_m2
from nmt.metrics.base import Metric, References, build_metric
from nmt.metrics.config import METRICS, MetricInfo, ScoreConfig
from nmt.metrics.gleu import gleu
from nmt.metrics.maxmatch import MaxMatch, max_match
from nmt.metrics.score_files import compare_files, score_files
from nmt.metrics.significance.paired import compare
from nmt.train.run.config_yaml import to_yaml

SIZE = 24


def corrupt(lines, fraction, seed):
    rng = random.Random(seed)
    return [
        " ".join(f"X{rng.randrange(9)}" if rng.random() < fraction else word for word in line.split()) for line in lines
    ]


REF = [" ".join(f"w{n}" for n in random.Random(seed).sample(range(99), 8 + seed % 7)) for seed in range(SIZE)]
SRC = corrupt(REF, 0.2, 0)


def corrected(fraction, seed):
    """The sources with a fraction of their errors fixed, and a few new ones."""
    rng = random.Random(seed)
    pairs = (zip(source.split(), reference.split(), strict=True) for source, reference in zip(SRC, REF, strict=True))
    return corrupt([" ".join(pair[rng.random() < fraction] for pair in words) for words in pairs], 0.03, seed)


TEXTS = {"ref": REF, "ref2": corrected(0.6, 9), "src": SRC} | {
    name: corrected(fraction, seed) for seed, (name, fraction) in enumerate({"a": 0.5, "b": 0.6, "c": 0.8}.items(), 1)
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SACREBLEU_SEED", raising=False)
    monkeypatch.setattr(PairedTest, "_DEFAULT_SAMPLES", {"bs": 200, "ar": 500})  # for speed
    for name, lines in TEXTS.items():
        write_lines(Path(name), lines)
    write_lines(Path("m2"), ["".join(format_m2(annotate(one, [ref])) for one, ref in zip(SRC, REF, strict=True))])


def composed(*arguments, file=None):
    return composing.composed("score", *arguments, *["--config-name", file] * bool(file))


def compared(hyp, **options):
    return compare_files(ScoreConfig(hyp=list(hyp), **{"ref": ["ref"], "src": "src"} | options))[0]


@pytest.mark.parametrize(
    ("options", "metric", "test"),
    [
        ({"lowercase": True, "tokenize": "char"}, BLEU(lowercase=True, tokenize="char"), "bs"),
        ({"metric": "chrf"}, CHRF(), "bs"),
        ({"metric": "chrf++"}, CHRF(word_order=2), "bs"),
        ({"metric": "ter"}, TER(), "bs"),
        ({"paired_test": "randomization"}, BLEU(), "ar"),
    ],
)
def test_intervals_and_p_values_equal_sacrebleus(options, metric, test):
    systems = [(name, TEXTS[name]) for name in "ac"]
    signatures, columns = PairedTest(systems, {"": metric}, [REF, SRC], test, n_ar_confidence=0)()
    ((name, signature),) = signatures.items()
    comparison = compared("ac", ref=["ref", "src"], **options)
    assert comparison.signature == str(signature)
    for ours, theirs in zip(comparison.systems, columns[name], strict=True):
        assert (ours.score.score, ours.p_value) == (theirs.score, theirs.p_value)
        assert ours.interval == pytest.approx((theirs.mean - theirs.ci, theirs.mean + theirs.ci))


def test_the_table_agrees_with_sacrebleus_command():
    ours = command("nmt-score", "hyp=[a,-]", "ref=ref", input=Path("b").read_text()).stdout.splitlines()
    theirs = json.loads(command("sacrebleu", "ref", "-i", "a", "b", "--paired-bs", "-f", "json").stdout)
    assert ours[0].split() == ["system", "BLEU", "95%", "interval", "p-value"]
    assert len({len(line) for line in ours[:3]}) == 1
    for line, name, system in zip(ours[1:3], ["a", "standard input"], theirs, strict=True):
        score, mean, half, p_value = (system["BLEU"][key] for key in ("score", "mean", "ci", "p_value"))
        last = f"{p_value:.4f}" if p_value else "baseline"
        assert " ".join(line.split()) == f"{name} {score:.2f} {mean - half:.2f} to {mean + half:.2f} {last}"
    assert ours[3].startswith("BLEU|nrefs:1|bs:1000|seed:12345|")


def test_one_path_gives_the_score_and_a_list_of_one_adds_the_interval(run):
    printed = partial(run, "score", "ref=ref")
    score = (metric := BLEU()).corpus_score(TEXTS["a"], [REF], n_bootstrap=200)
    interval = pytest.approx([score._mean - score._ci, score._mean + score._ci])
    plain, listed = (json.loads(printed(hyp, "format=json")) for hyp in ("hyp=a", "hyp=[a]"))
    assert list(plain) == ["metric", "score", "signature", "summary"]
    system = {"hyp": "a", **plain, "interval": interval, "p_value": None}
    assert listed == {"signature": str(metric.get_signature()), "systems": [system]}
    assert printed("hyp=a") == plain["summary"] + "\n"
    assert printed("hyp=[a]").splitlines()[0].split() == ["system", "BLEU", "95%", "interval"]


def gleu_of_samples(lines, samples):
    return [gleu([lines[n] for n in rows], [SRC[n] for n in rows], [[REF[n]] for n in rows]).score for rows in samples]


def max_match_of_samples(lines, samples):
    counts = np.array([max_match([lines[n]], [annotate(SRC[n], [REF[n]])]) for n in range(SIZE)])
    return [MaxMatch(*counts[rows].sum(0)).score for rows in samples]


@pytest.mark.parametrize(("metric", "rescore"), [("gleu", gleu_of_samples), ("m2", max_match_of_samples)])
def test_corrections_are_compared_as_by_scoring_each_sample(monkeypatch, metric, rescore):
    monkeypatch.setattr("nmt.metrics.gleu._DRAWS", 1)  # all are alike with one reference
    samples = [range(SIZE), *np.random.default_rng(12345).choice(SIZE, (200, SIZE))]
    scores = np.array([rescore(TEXTS[name], samples) for name in "ab"])
    systems = compared("ab", metric=metric).systems
    for system, (whole, *sampled) in zip(systems, scores, strict=True):
        half = (sorted(sampled)[-6] - sorted(sampled)[5]) / 2
        assert system.score.score == pytest.approx(whole)
        assert system.interval == pytest.approx((np.mean(sampled) - half, np.mean(sampled) + half))
    observed, *gaps = abs(scores[0] - scores[1])
    assert 0.02 < systems[1].p_value == (1 + sum(gaps - np.mean(gaps) > observed)) / 201
    assert compared("ab", metric=metric, ref=["m2"], src=None).systems == systems


@pytest.mark.parametrize(("metric", "tolerance"), [("gleu", 0.2), ("m2", 0)])
def test_with_several_annotators_the_sufficient_statistics_give_the_corpus_score(metric, tolerance):
    options = {"metric": metric, "ref": ["ref", "ref2"], "src": "src"}
    (plain,) = score_files(ScoreConfig(hyp="b", **options))
    built = build_metric(metric, References([REF, TEXTS["ref2"]], SRC))
    totals = np.sum(built.sentence_statistics(TEXTS["b"]), axis=0)
    assert abs(built.score_from_statistics(totals) - plain.score) <= tolerance
    assert compared("b", **options).systems[0].score == plain


@pytest.mark.parametrize(("fixed", "test"), [(0, "bootstrap"), (1, "bootstrap"), (4, "randomization")])
def test_systems_that_hardly_differ_get_the_exact_p_value(fixed, test):
    rows = [n for n in range(SIZE) if TEXTS["a"][n] != REF[n]][:fixed]

    def mixed(picks):
        chosen = {row for row, pick in zip(rows, picks, strict=True) if pick}
        return [(REF if n in chosen else TEXTS["a"])[n] for n in range(SIZE)]

    scores = np.array([BLEU().corpus_score(mixed(picks), [REF]).score for picks in product([0, 1], repeat=fixed)])
    gaps = abs(scores - scores[::-1])  # for each way to swap the systems' sentences
    write_lines(Path("b"), mixed([1] * fixed))
    assert compared("ab", paired_test=test).systems[1].p_value == np.mean(gaps >= gaps[0])


class ExactMatch(Metric):
    def sentence_statistics(self, hypotheses):
        return [[any(hypotheses[row] == lines[row] for lines in self.references.texts), 1] for row in self.rows]

    def score_from_statistics(self, totals):
        return 100 * float(totals[0] / totals[1])


def test_a_new_metric_needs_only_two_methods_and_a_row_in_the_table(monkeypatch):
    monkeypatch.setitem(METRICS, "exact", MetricInfo("EM", f"{__name__}:ExactMatch"))
    metric, half = build_metric("exact", References([REF])), [*REF[:12], *["no"] * 12]
    assert metric.corpus_score(half).summary == "EM|nrefs:1 = 50.00"
    assert metric.validation_scores(half) == {"exact": 50}
    assert metric.sentence_scores(half)[1] == [100] * 12 + [0] * 12
    baseline, perfect = compare([half, REF], metric, "bootstrap").systems
    assert baseline.interval[0] < 50 < baseline.interval[1] and perfect.p_value < 0.01


def test_systems_that_both_score_zero_do_not_differ():
    write_lines(Path("a"), ["no"] * SIZE)
    write_lines(Path("b"), ["no no"] * SIZE)
    assert compared("ab").systems[1].p_value == 1


def test_an_interval_stays_within_the_scale():
    write_lines(Path("a"), ["no", *REF[1:]])
    assert compared("a").systems[0].interval[1] == 100


def test_results_repeat_and_follow_sacrebleus_seed(monkeypatch):
    environment = dict(os.environ)
    first = compared("ab")
    assert (compared("ab"), os.environ) == (first, environment)
    monkeypatch.setenv("SACREBLEU_SEED", "7")
    assert "|seed:7|" in (other := compared("ab")).signature
    assert other.systems != first.systems
    for seed in ("0", "none", "-1"):
        monkeypatch.setenv("SACREBLEU_SEED", seed)
        with pytest.raises(UserError, match="SACREBLEU_SEED"):
            compared("ab")


def test_outputs_may_come_through_pipes():
    pipes = [os.pipe() for _ in "ab"]
    for name, (_, end) in zip("ab", pipes, strict=True):
        os.write(end, Path(name).read_bytes())
        os.close(end)
    assert compared([f"/dev/fd/{end}" for end, _ in pipes]) == compared("ab")
    for end, _ in pipes:
        os.close(end)


@pytest.mark.parametrize(
    ("hyp", "options", "message"),
    [
        (["a", "one"], {}, "a has 24, one has 1, ref has 24"),
        (["a", "one"], {"metric": "gleu"}, "a has 24, one has 1, ref has 24, src has 24"),
        (["a", "one"], {"metric": "m2", "ref": ["m2"]}, "a has 24, one has 1"),
        (["a", "m2"], {"metric": "m2"}, "m2 is M2"),
        (["-", "-"], {}, "standard input can be read only once"),
        (["a", "-"], {"metric": "m2", "src": "-"}, "standard input can be read only once"),
        (["pipe", "pipe"], {}, "pipe can be read only once"),
        (["one", "one"], {"ref": ["one"]}, "one sentence gives no interval"),
    ],
)
def test_what_cannot_be_compared_is_rejected(hyp, options, message):
    write_lines(Path("one"), REF[:1])
    os.mkfifo("pipe")
    with pytest.raises(UserError, match=message):
        compared(hyp, **options)


def test_a_paired_test_of_one_path_is_rejected():
    with pytest.raises(UserError, match="paired_test compares outputs"):
        score_files(composed("hyp=a", "ref=ref", "paired_test=randomization"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        *((text, text) for text in ["2024", "a,b", "org/name", "null", "[a].de", "[a,c]"]),
        ("[1, ~/b,'c,d',\\${e}]", ["1", str(Path.home() / "b"), "c,d", "${e}"]),
        pytest.param(f"[{'output,' * 50}a]", ["output"] * 50 + ["a"], id="longer than a file's name"),
    ],
)
def test_one_path_or_a_list_is_taken_as_typed_and_survives_a_config_file(typed, expected):
    Path("[a,c]").touch()
    config = composed(f"hyp={typed}")
    assert config.hyp == expected
    Path("saved.yaml").write_text(to_yaml(config))
    assert composed(file="saved") == config


@pytest.mark.parametrize(("written", "expected"), [("2024", "2024"), ("[1, b]", ["1", "b"])])
def test_a_number_in_a_config_file_is_a_path(written, expected):
    Path("saved.yaml").write_text(f"hyp: {written}")
    assert composed(file="saved").hyp == expected
    assert composed("hyp=c", file="saved").hyp == "c"


@pytest.mark.parametrize("written", ["null", "[]", "[[a]]", "{a: b}"])
def test_what_is_no_path_is_rejected(written):
    Path("saved.yaml").write_text(f"hyp: {written}")
    with pytest.raises(UserError, match="bad value for hyp"):
        composed(file="saved")
