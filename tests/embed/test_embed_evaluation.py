"""Nearest neighbors, word similarity and analogies. gensim is the oracle."""

import itertools
import random
import re

import numpy as np
import pytest
from gensim.models import KeyedVectors
from helpers import write_lines

import nmt
from nmt.embed.evaluation import read_analogies, read_similarity_pairs
from nmt.io.word_vectors import write_vectors


@pytest.fixture
def space(tmp_path):
    """Words that are a noisy sum of two parts, so that many analogies hold. Some come again in capitals."""
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 6, 12))
    words = [f"w{a}{b}" for a in range(6) for b in range(6)]
    table = (first[:, None] + second).reshape(36, 12)[[*range(36), *range(10)]] + 0.7 * rng.normal(size=(46, 12))
    words += [word.upper() for word in words[:10]]
    write_vectors(path := str(tmp_path / "v"), *table.shape, zip(words, table.astype(np.float32), strict=True))
    return KeyedVectors.load_word2vec_format(path)


def test_neighbors_are_gensims(run, space):
    rows = [line.split("\t") for line in run("embed", "vectors=v", "neighbours=[W01,cat,W55]", "top=5").splitlines()]
    expected = space.most_similar("W01", topn=5) + space.most_similar("w55", topn=5)
    assert [(row[1], float(row[2])) for row in rows] == [(word, pytest.approx(x, abs=1e-4)) for word, x in expected]
    assert "no vector for 'cat'" in run("embed", "vectors=v", "neighbours=cat", fails=True)


def test_similarity_is_gensims(run, space, tmp_path):
    rng, words = random.Random(0), [*space.index_to_key, "cat"]
    lines = [
        f"{a}\t{b}\t{rng.randrange(4) + 3 * (a[1] == b[1])}" for a, b in (rng.sample(words, 2) for _ in range(200))
    ]
    lines = [line for line in lines if len(set(line.lower().split())) == 3]
    _, spearman, missing = space.evaluate_word_pairs(write_lines(tmp_path / "pairs", ["# a comment", *lines]))
    printed = run("embed", "vectors=v", "similarity=pairs")
    assert float(re.search(r"Spearman (\S+)", printed)[1]) == pytest.approx(spearman.statistic, abs=1e-3)
    assert f"on {round(len(lines) * (1 - missing / 100))} of {len(lines)} pairs" in printed


def test_analogies_are_gensims(run, space, tmp_path):
    questions = [f"w{a}0 W{a}{c} w{b}0 w{b}{c}" for a, b in itertools.permutations(range(6), 2) for c in range(1, 6)]
    lines = [": first", *questions[:70], "a b c d", ": second", *questions[70:]]
    _, sections = space.evaluate_word_analogies(write_lines(tmp_path / "questions", lines))
    printed = run("embed", "vectors=v", "analogies=questions")
    expected = [(str(right := len(one["correct"])), str(right + len(one["incorrect"]))) for one in sections]
    assert re.findall(r"(\d+) of (\d+)", printed) == expected and 20 < right < 140
    assert printed.endswith("1 more lack a vector\n")


@pytest.mark.parametrize(
    "content",
    [
        "tiger cat 7.35\nNew York 2\n",
        '\ufeffWord 1,Word 2,Human (mean)\r\n,,\r\ntiger,cat,7.35,\r\n"New",York,2,note\r\n',
        "Word 1,Word 2,Human (mean),1,2\ntiger,cat,7.35,9,6\nNew,York,2,1,3\n",
        ",first,second,score\n0,tiger,cat,7.35\n1,New,York,2\n",
        "tiger,cat,７．３５\nNew,York,２\n",
        "My scores\nA;B;Score\ntiger;cat;7,35\nNew;York;2\n",
        "word1\tword2\tPOS\tSimLex999\tconc\ntiger\tcat\tN\t7.35\t4\nNew \tYork\tA\t2\t1\n",
    ],
)
def test_scored_pairs_are_read_as_people_save_them(tmp_path, content):
    (tmp_path / "pairs").write_text(content, "utf-8")
    assert read_similarity_pairs(str(tmp_path / "pairs"), "utf-8") == [("tiger", "cat", 7.35), ("New", "York", 2)]


def test_an_empty_cell_among_a_questions_words_is_named(tmp_path, caplog):
    read_similarity_pairs(write_lines(tmp_path / "pairs", ["a,b,1", "c,d,2", "Total,,3"]), "utf-8")
    read_analogies(write_lines(tmp_path / "analogies", ["a,b,c,d", "a,,c,d"]), "utf-8")
    assert re.findall(r"(\w+, line \d) has an empty cell", caplog.text) == ["pairs, line 3", "analogies, line 2"]


@pytest.mark.parametrize("score", ["", "n/a"])
def test_a_first_pair_without_its_score_is_not_dropped_in_silence(tmp_path, caplog, score):
    caplog.set_level("INFO", "nmt")
    lines = ["A,B,Score", f"a,b,{score}", "c,d,1", "e,f,2"]
    assert len(read_similarity_pairs(write_lines(tmp_path / "pairs", lines), "utf-8")) == 2
    assert "line 1 is taken for a header" in caplog.text
    assert re.findall(r"line \d has no score", caplog.text) == ["line 2 has no score"]


@pytest.mark.parametrize(
    ("read", "lines", "message"),
    [
        (read_similarity_pairs, ["a b 1", "c d"], "line 2 has no score"),
        (read_similarity_pairs, ["a b"], "no line of two words and a score"),
        (read_analogies, [": section", "a b c"], "line 2 has 3 word"),
        (read_analogies, [""], "no line of four words"),
    ],
)
def test_bad_questions_are_explained(tmp_path, read, lines, message):
    with pytest.raises(nmt.UserError, match=message):
        read(write_lines(tmp_path / "questions", lines), "utf-8")
