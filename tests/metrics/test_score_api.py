"""`nmt.score`: the shapes that it reads, and its agreement with sacrebleu and with the command."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import UNSEEN, write_lines
from processes import run_python
from sacrebleu.metrics import BLEU, CHRF, TER

import nmt

SRC, REF = map(list, zip(*UNSEEN[:12], strict=True))
HYP = [line.rpartition(" ")[0] for line in REF]
OTHER = [f"Also {line}" for line in HYP]


@pytest.fixture(autouse=True)
def files(run):
    for name, lines in {"src": SRC, "ref": REF, "hyp": HYP, "other": OTHER}.items():
        write_lines(Path(name), lines)


@pytest.mark.parametrize(
    ("options", "name", "oracle"),
    [
        ({}, "bleu", BLEU()),
        ({"metric": "BLEU", "tokenize": "char", "lowercase": True}, "bleu", BLEU(True, tokenize="char")),
        ({"metric": ("chrf++",)}, "chrf++", CHRF(word_order=2)),
        ({"metric": "ter"}, "ter", TER()),
    ],
)
def test_scores_and_signatures_equal_sacrebleus(options, name, oracle):
    scores, expected = nmt.score(HYP, REF, **options), oracle.corpus_score(HYP, [REF])
    assert scores == {name: expected.score}
    assert scores.signatures == {name: str(oracle.get_signature())}
    assert str(scores) == expected.format(signature=scores.signatures[name])
    assert json.loads(json.dumps(scores)) == scores and str(pickle.loads(pickle.dumps(scores))) == str(scores)


def test_every_metric_agrees_with_the_command(run):
    metric = "bleu,chrf,chrf++,ter,gleu,m2"
    arguments = ["score", "hyp=hyp", "ref=[ref,other]", "src=src", f"metric={metric}"]
    scores = nmt.score(HYP, [REF, OTHER], sources=SRC, metric=metric)
    assert f"{scores}\n" == run(*arguments)
    assert list(scores.details.values()) == json.loads(run(*arguments, "format=json"))


def test_a_text_may_be_any_iterable_or_a_path():
    expected = nmt.score(HYP, REF)
    write_lines(Path("pairs.tsv"), map("\t".join, zip(SRC, REF, strict=True)))
    untidy = [f"\ufeff{HYP[0]}", *(f"{line}\r\n" for line in HYP[1:])]
    for hypotheses in (tuple(HYP), iter(HYP), np.array(HYP), untidy, "hyp", Path("hyp")):
        assert nmt.score(hypotheses, REF) == expected
    for references in (iter(REF), [REF], [[line] for line in REF], "ref", [Path("ref")], "pairs.tsv"):
        assert nmt.score(HYP, references) == expected
    assert nmt.score(HYP, "pairs.tsv", metric="gleu") == nmt.score(HYP, REF, sources=SRC, metric="gleu")


@pytest.mark.parametrize("hypotheses", [HYP, Path("hyp")])
def test_several_references_may_come_by_stream_or_by_sentence(hypotheses):
    by_sentence = list(zip(REF, OTHER, strict=True))
    for references in (
        [REF, OTHER],
        by_sentence,
        np.array(by_sentence),
        {"a": REF, "b": "other"},
        [Path("ref"), OTHER],
    ):
        assert nmt.score(hypotheses, references)["bleu"] == BLEU().corpus_score(HYP, [REF, OTHER]).score
    partial = [*OTHER[:5], *[None] * 7]
    for references in ([REF, partial], [*by_sentence[:5], *([line] for line in REF[5:])]):
        assert nmt.score(hypotheses, references)["bleu"] == BLEU().corpus_score(HYP, [REF, partial]).score


def test_one_sentence_may_have_several_references():
    expected = BLEU().corpus_score(HYP[:1], [REF[:1], OTHER[:1]]).score
    assert nmt.score(HYP[:1], [[REF[0], OTHER[0]]]) == nmt.score(HYP[:1], [REF[:1], OTHER[:1]]) == {"bleu": expected}


@pytest.mark.parametrize("line", ["a\tb c d f", '{"hypotheses": 1} a', "It [-is-]{+was+} here", "0\t-1.0000\tx y"])
def test_the_format_of_a_list_is_never_guessed(line):
    assert (
        nmt.score([line] * 3, ["a b c d e"] * 3)["bleu"] == BLEU().corpus_score([line] * 3, [["a b c d e"] * 3]).score
    )


def test_sentence_scores_are_lists():
    expected = [CHRF().sentence_score(one, [reference]).score for one, reference in zip(HYP, REF, strict=True)]
    assert nmt.score(HYP, ["", *REF[1:]], metric="chrf", sentence_level=True) == {"chrf": [None, *expected[1:]]}


def test_a_dict_of_outputs_gets_the_commands_paired_test(run):
    scores = nmt.score({"hyp": HYP, "other": Path("other")}, REF)
    assert f"{scores}\n" == run("score", "hyp=[hyp,other]", "ref=ref")
    assert scores["bleu"]["hyp"]["p_value"] is None and 0 < scores["bleu"]["other"]["p_value"] <= 1


@pytest.mark.parametrize(
    ("hypotheses", "references", "options", "message"),
    [
        ("A dog runs. " * 99, "A dog runs.", {}, "hypotheses is a string, but no file .* give a list"),
        (HYP[:1], REF[0], {}, "references is a string"),
        (HYP, REF[1:], {}, "hypotheses has 12 and references has 11"),
        (HYP, [REF, REF[1:]], {}, r"references\[1\] has 11"),
        (HYP, [[line] for line in REF[1:]], {}, "hypotheses has 12"),
        (HYP[1:], "ref", {}, "hypotheses> has 11, ref has 12"),
        (HYP[:2], [REF[:2], OTHER[:2]], {}, "2 lists of 2"),
        (HYP, [line.split() for line in REF], {}, "lists of tokens"),
        ([line.split() for line in HYP], REF, {}, r"hypotheses\[0\] is .* one string for each sentence"),
        ([*HYP[1:], None], REF, {}, r"hypotheses\[11\] is None"),
        (HYP, [REF, "other"], {}, "mixes strings"),
        ("hyp", ["ref", "other"], {}, "pathlib.Path"),
        ({"a": ["hyp", "other"]}, "ref", {}, "pathlib.Path"),
        (set(HYP), REF, {}, "must be a list of lines"),
        (HYP, None, {}, "must be a list of lines"),
        ([], [], {}, "nothing to score"),
        ({}, REF, {}, "empty dict"),
        (HYP, {}, {}, "empty dict"),
        (HYP, REF, {"metric": "blue"}, "did you mean bleu"),
        (HYP, REF, {"metric": 3}, "metric must be a string"),
        (HYP, REF, {"metric": "gleu"}, "sources="),
        (HYP, REF, {"metric": "m2", "sources": SRC[1:]}, "sources has 11"),
    ],
)
def test_a_wrong_or_ambiguous_shape_is_rejected(hypotheses, references, options, message):
    with pytest.raises(nmt.UserError, match=message):
        nmt.score(hypotheses, references, **options)


@pytest.mark.slow
def test_scoring_imports_neither_torch_nor_hydra():
    code = "import nmt, sys; nmt.score({'a': [['x'], ['y']], 'b': [['x'], ['z']]}, ['x']); print(*sys.modules)"
    modules = set(run_python("-c", code).stdout.split())
    assert "sacrebleu" in modules and not modules & {"torch", "hydra", "scipy"}
