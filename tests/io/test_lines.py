import bz2
import gzip
import lzma
import os
import threading

import pytest

from nmt import CorpusConfig, UserError
from nmt.data.corpus import read_pairs
from nmt.io.lines import read_lines

CLEAN = "a ü\n\nb\n".encode()


def read_aligned(paths):
    return read_pairs(CorpusConfig(src=paths[0], tgt=paths[1]), "data.train", "utf-8")


@pytest.mark.parametrize("inside", ["\r", "\u2028", "\x85", "\f", "\0", "\t"])
def test_only_lf_ends_a_line(save, inside):
    paths = [save(f"a{inside}b\nc\n", "src"), save("x\ny\n", "tgt")]
    assert list(read_aligned(paths)) == [(f"a{inside}b", "x"), ("c", "y")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crlf", CLEAN.replace(b"\n", b"\r\n")),
        ("bom", b"\xef\xbb\xbf" + CLEAN),
        ("unended", CLEAN[:-1]),
        ("file.gz", gzip.compress(CLEAN, mtime=0)),
        ("FILE.GZ", gzip.compress(CLEAN, mtime=0)),
        ("file.bz2", bz2.compress(CLEAN)),
        ("file.xz", lzma.compress(CLEAN)),
    ],
)
def test_files_as_people_save_them_equal_the_clean_one(save, name, content):
    assert list(read_lines(save(content, name))) == ["a ü", "", "b"]


@pytest.mark.parametrize("content", [CLEAN, gzip.compress(CLEAN, mtime=0)])
def test_a_fifo_equals_the_file(tmp_path, content):
    os.mkfifo(tmp_path / "fifo")
    threading.Thread(target=(tmp_path / "fifo").write_bytes, args=[content], daemon=True).start()
    assert list(read_lines(str(tmp_path / "fifo"))) == ["a ü", "", "b"]


def test_two_fifos_may_have_one_writer(tmp_path):
    paths = [tmp_path / "src", tmp_path / "tgt"]
    for path in paths:
        os.mkfifo(path)

    def write():
        with paths[0].open("w") as source, paths[1].open("w") as target:
            source.write("a\n")
            target.write("b\n")

    threading.Thread(target=write, daemon=True).start()
    rows = []
    reader = threading.Thread(target=lambda: rows.extend(read_aligned(paths)), daemon=True)
    reader.start()
    reader.join(20)
    assert rows == [("a", "b")]


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 5001), ("utf-16", 1)])
def test_other_encodings_are_named_and_can_be_chosen(save, encoding, line):
    path = save(("abc\n" * 5000 + "ü\n").encode(encoding))
    with pytest.raises(UserError, match=f"{path}, line {line} is not utf-8.*encoding"):
        list(read_lines(path))
    assert list(read_lines(path, encoding))[-1] == "ü"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["A dog.\tEin Hund.", "a\tb", "Собака", "Köter,Hund", "कुत्ता है", "42"])
def test_utf_16_without_a_bom_is_named_and_can_be_chosen(save, encoding, text):
    path = save(f"{text}\n{text}\n".encode(encoding))
    with pytest.raises(UserError, match=r"looks like UTF-16.*encoding=utf-16-le"):
        list(read_lines(path))
    assert list(read_lines(path, encoding)) == [text] * 2


def test_the_encoding_utf_16_says_that_it_needs_a_bom(save):
    with pytest.raises(UserError, match=r"not utf-16 text with a byte order mark.*utf-16-le"):
        list(read_lines(save("ab\n".encode("utf-16-le")), "utf-16"))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_every_line_before_a_bad_byte_comes_out_of_a_pipe(tmp_path, compress):
    os.mkfifo(tmp_path / "fifo")
    content = compress("Grüße\n".encode() * 50 + b"caf\xe9\nmore\n")
    threading.Thread(target=(tmp_path / "fifo").write_bytes, args=[content], daemon=True).start()
    lines = read_lines(str(tmp_path / "fifo"))
    assert [next(lines) for _ in range(50)] == ["Grüße"] * 50
    with pytest.raises(UserError, match="line 51 is not utf-8"):
        next(lines)


def test_unreadable_files_are_named(save, tmp_path):
    for path in (
        str(tmp_path / "missing"),
        str(tmp_path),
        save(gzip.compress(CLEAN, mtime=0)[:-9], "truncated.gz"),
        save("a", "x.xz"),
    ):
        with pytest.raises(UserError, match=f"cannot read {path}"):
            list(read_lines(path))
    with pytest.raises(UserError, match="unknown encoding 'utf-9'"):
        list(read_lines(save(CLEAN), "utf-9"))


@pytest.mark.parametrize("line", ["x" * 1_000_001, "李" * 400_000], ids=["ascii", "wide"])
def test_a_line_over_a_megabyte_is_rejected_by_number(save, line):
    with pytest.raises(UserError, match="line 2 is over 1 MB"):
        list(read_lines(save(f"{'x' * 1_000_000}\r\n{line}\nb\n")))


def test_unequal_sides_give_both_counts_unless_the_surplus_is_blank(save):
    with pytest.raises(UserError, match=r"src has 2, .*tgt has 5"):
        list(read_aligned([save("a\nb\n", "src"), save("v\nw\n\ny\nz\n", "tgt")]))
    assert list(read_aligned([save("a\n\n \n", "src"), save("v\n", "tgt")])) == [("a", "v")]


@pytest.mark.parametrize(("content", "warns"), [("a\rb\r", True), ("a\rb\nc", False), ("a\r", False)])
def test_lines_that_end_in_cr_alone_get_a_warning(save, caplog, content, warns):
    list(read_lines(save(content)))
    assert ("CR alone" in caplog.text) == warns
