"""Word vector files. gensim is the oracle."""

import gzip

import numpy as np
import pytest
from gensim.models import KeyedVectors
from helpers import write_lines

import nmt
from nmt.io.word_vectors import read_vectors, write_vectors

WORDS = ["the", "▁李", "a\u00a0b", "12", "#", "x\u2028y", "nan"]
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 3)).astype(np.float32)
TABLE[0] = np.frombuffer(b"\n \n?\n\n\n\n    ", "<f4")  # bytes that end a line, or a word


def written(path, words=WORDS, table=TABLE):
    write_vectors(str(path), *table.shape, zip(words, table, strict=True))
    return str(path)


def assert_holds(path, words=WORDS, table=TABLE):
    result = read_vectors(str(path))
    assert result.words == words and np.array_equal(result.table, table)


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
        ("v.bin", b"1 1\na \x00\x00\x80\x3f\nb \x00\x00\x80\x3f", "continues after the 1 vectors"),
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
def test_a_word_truncated_in_mid_character_is_reported_and_the_others_load(tmp_path, caplog, name, words):
    written(path := tmp_path / name, words, TABLE[:3])
    path.write_bytes(path.read_bytes().replace("李明".encode(), "李明".encode()[:-1]))
    assert_holds(path, words[::2], TABLE[:3:2])
    assert "1 word(s) of" in caplog.text and "word 2, '李?'" in caplog.text


@pytest.mark.parametrize("name", ["v.bin", "v.txt"])
def test_words_in_another_encoding_are_rejected_and_not_skipped(tmp_path, name):
    written(path := tmp_path / name, words := ["the", "Köter", "dog"], TABLE[:3])
    path.write_bytes(path.read_bytes().replace("Köter".encode(), "Köter".encode("latin-1")))
    with pytest.raises(nmt.UserError, match=r"word 2 of .* is not utf-8 text.*encoding option"):
        read_vectors(str(path))
    assert read_vectors(str(path), "latin-1").words == words


def test_the_name_of_a_link_decides_the_format(tmp_path):
    (tmp_path / "v.gz").symlink_to(tmp_path / "plain")
    assert_holds(written(tmp_path / "v.gz"))
    assert gzip.decompress((tmp_path / "plain").read_bytes()).startswith(b"7 3\n")
