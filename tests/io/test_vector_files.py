"""Files of vectors, and the questions that are put to them. gensim is the oracle."""

import gzip
import itertools
import random
import re

import numpy as np
import pytest
from gensim.models import KeyedVectors
from helpers import write_lines

import nmt
from nmt.embed.evaluation import read_analogies, read_pairs
from nmt.io.word_vectors import read_vectors, write_vectors

WORDS = ["the", "▁李", "a\u00a0b", "12", "#", "x\u2028y", "nan"]
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 3)).astype(np.float32)
TABLE[0] = np.frombuffer(b"\n \n?\n\n\n\n    ", "<f4")  # bytes that end a line, or a word


def written(path, words=WORDS, table=TABLE):
    write_vectors(str(path), *table.shape, zip(words, table, strict=True))
    return str(path)


def assert_holds(path, words=WORDS, table=TABLE):
    found = read_vectors(str(path))
    assert found.words == words and np.array_equal(found.table, table)


@pytest.mark.parametrize("name", ["v.txt", "v.bin", "v.vec.gz", "V.BIN.gz"])
def test_gensim_reads_our_files_and_we_read_gensims(tmp_path, name):
    is_binary = "bin" in name.lower()
    theirs = KeyedVectors.load_word2vec_format(written(tmp_path / name), binary=is_binary)
    assert theirs.index_to_key == WORDS and np.array_equal(theirs.vectors, TABLE)
    assert_holds(tmp_path / name)
    theirs.save_word2vec_format(str(tmp_path / name), binary=is_binary)
    assert_holds(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        "a 1 2\nb 3e0 -4.5\n",
        "2 2\na 1 2 \nb 3 -4.5 \n",
        "\ufeff2 2\r\n\r\na  1  2\r\nb 3 -4.5",
        "a\t1\t2\nb\t3\t-4.5\n\n",
        "a 1 2\nb 3 -4.5\na 7 7\n",
    ],
)
def test_text_of_other_tools_is_read(tmp_path, content):
    (tmp_path / "v").write_text(content, "utf-8")
    assert_holds(tmp_path / "v", ["a", "b"], [[1, 2], [3, -4.5]])


@pytest.mark.parametrize(("words", "is_odd"), [(["7", "12"], False), (["0.5", "a"], False), (["0", "-0.25"], True)])
def test_numbers_may_be_words(tmp_path, caplog, words, is_odd):
    assert_holds(write_lines(tmp_path / "v", [f"{word} 1 2" for word in words]), words, [[1, 2], [1, 2]])
    assert ("has only numbers" in caplog.text) == is_odd


def test_the_command_converts_gloves_words_with_spaces_too(run, tmp_path):
    write_lines(tmp_path / "glove", ["a 1 2", ". . . 3 4"])
    assert_holds(tmp_path / "glove", ["a", ". . ."], [[1, 2], [3, 4]])
    run("embed", "vectors=glove", "output=new/v.bin")
    assert_holds(tmp_path / "new/v.bin", ["a", "._._."], [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v", b"\n", "holds no vectors"),
        ("v", b"a 1 2\nb 3", "line 2 has 1 numbers, and the dimension is 2"),
        ("v", b"1 2\na 1 2 3\n", "line 2 has 3 numbers, and the dimension is 2"),
        ("v", b"3 2\na 1 2\n", "has 1 vectors, and its first line says 3"),
        ("v", b"a 1 2,5\n", "line 1 has '2,5' where a number"),
        ("v", "a 1 2\n".encode("utf-16-le"), "looks like UTF-16"),
        ("v", b"a 1 1e99\n", "not finite"),
        ("v", b"1 1\na \x00\x00\x80\x3f\n", "ends in .bin"),
        ("v.bin", b"2 1\na \x00\x00\x80\x3f\nb \x00", "ends within vector 2 of 2"),
        ("v.bin", b"1 1\na \x00\x00\x80\x3f\nb \x00\x00\x80\x3f", "goes on after the 1 vectors"),
        ("v.bin", b"1 1\n\xff \x00\x00\x80\x3f\n", "word 1 .* is not utf-8"),
        ("v.bin", b"a 1 2\n", "does not start with a count"),
        ("v.bin", b"1 2\na 0.5 0.25\n", "is text"),
        ("v.bin.gz", gzip.compress(b"1 1\na \x00\x00\x80\x3f\n", mtime=0)[:-12], "cannot read"),
    ],
)
def test_bad_files_are_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(nmt.UserError, match=message):
        read_vectors(str(tmp_path / name))


@pytest.mark.parametrize("name", ["v.bin", "v.txt"])
@pytest.mark.parametrize("words", [["the", "李明", "dog"], ["Köter", "李明", "李"]])
def test_a_word_cut_in_mid_character_is_reported_and_the_others_load(tmp_path, caplog, name, words):
    written(path := tmp_path / name, words, TABLE[:3])
    path.write_bytes(path.read_bytes().replace("李明".encode(), "李明".encode()[:-1]))
    assert_holds(path, words[::2], TABLE[:3:2])
    assert "1 word(s) of" in caplog.text and "word 2, '李?'" in caplog.text


@pytest.mark.parametrize("name", ["v.bin", "v.txt"])
def test_words_in_another_encoding_are_refused_and_not_left_out(tmp_path, name):
    written(path := tmp_path / name, words := ["the", "Köter", "dog"], TABLE[:3])
    path.write_bytes(path.read_bytes().replace("Köter".encode(), "Köter".encode("latin-1")))
    with pytest.raises(nmt.UserError, match=r"word 2 of .* is not utf-8 text.*encoding key"):
        read_vectors(str(path))
    assert read_vectors(str(path), "latin-1").words == words


def test_the_name_of_a_link_decides_the_format(tmp_path):
    (tmp_path / "v.gz").symlink_to(tmp_path / "plain")
    assert_holds(written(tmp_path / "v.gz"))
    assert gzip.decompress((tmp_path / "plain").read_bytes()).startswith(b"7 3\n")


@pytest.fixture
def space(tmp_path):
    """Words that are a noisy sum of two parts, so that many analogies hold. Some come again in capitals."""
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 6, 12))
    words = [f"w{a}{b}" for a in range(6) for b in range(6)]
    table = (first[:, None] + second).reshape(36, 12)[[*range(36), *range(10)]] + 0.7 * rng.normal(size=(46, 12))
    path = written(tmp_path / "v", words + [word.upper() for word in words[:10]], table.astype(np.float32))
    return KeyedVectors.load_word2vec_format(path)


def test_neighbours_are_gensims(run, space):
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
    assert read_pairs(str(tmp_path / "pairs"), "utf-8") == [("tiger", "cat", 7.35), ("New", "York", 2)]


def test_an_empty_cell_among_a_questions_words_is_named(tmp_path, caplog):
    read_pairs(write_lines(tmp_path / "pairs", ["a,b,1", "c,d,2", "Total,,3"]), "utf-8")
    read_analogies(write_lines(tmp_path / "analogies", ["a,b,c,d", "a,,c,d"]), "utf-8")
    assert re.findall(r"(\w+, line \d) has an empty cell", caplog.text) == ["pairs, line 3", "analogies, line 2"]


@pytest.mark.parametrize("score", ["", "n/a"])
def test_a_first_pair_without_its_score_is_not_dropped_in_silence(tmp_path, caplog, score):
    caplog.set_level("INFO", "nmt")
    lines = ["A,B,Score", f"a,b,{score}", "c,d,1", "e,f,2"]
    assert len(read_pairs(write_lines(tmp_path / "pairs", lines), "utf-8")) == 2
    assert "line 1 is taken for a header" in caplog.text
    assert re.findall(r"line \d has no score", caplog.text) == ["line 2 has no score"]


@pytest.mark.parametrize(
    ("read", "lines", "message"),
    [
        (read_pairs, ["a b 1", "c d"], "line 2 has no score"),
        (read_pairs, ["a b"], "no line of two words and a score"),
        (read_analogies, [": section", "a b c"], "line 2 has 3 word"),
        (read_analogies, [""], "no line of four words"),
    ],
)
def test_bad_questions_are_explained(tmp_path, read, lines, message):
    with pytest.raises(nmt.UserError, match=message):
        read(write_lines(tmp_path / "questions", lines), "utf-8")
