import bz2
import gzip
import json
import lzma
import os
import threading

import pytest

from nmt import CorpusConfig, UserError
from nmt.data.corpus import check_corpus, read_pairs
from nmt.io.lines import read_aligned, read_lines

CLEAN = "a ü\n\nb\n".encode()


@pytest.fixture
def save(tmp_path):
    def save(content, name="file"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


def table(path, columns=None):
    return list(read_pairs(CorpusConfig(path=path, columns=columns), "data.train", "utf-8"))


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


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_line_before_a_bad_byte_comes_out_of_a_pipe(tmp_path, pack):
    os.mkfifo(tmp_path / "fifo")
    content = pack("Grüße\n".encode() * 50 + b"caf\xe9\nmore\n")
    threading.Thread(target=(tmp_path / "fifo").write_bytes, args=[content], daemon=True).start()
    lines = read_lines(str(tmp_path / "fifo"))
    assert [next(lines) for _ in range(50)] == ["Grüße"] * 50
    with pytest.raises(UserError, match="line 51 is not utf-8"):
        next(lines)


def test_unreadable_files_are_named(save, tmp_path):
    for path in (
        str(tmp_path / "missing"),
        str(tmp_path),
        save(gzip.compress(CLEAN, mtime=0)[:-9], "cut.gz"),
        save("a", "x.xz"),
    ):
        with pytest.raises(UserError, match=f"cannot read {path}"):
            list(read_lines(path))
    with pytest.raises(UserError, match="unknown encoding 'utf-9'"):
        list(read_lines(save(CLEAN), "utf-9"))


@pytest.mark.parametrize("line", ["x" * 1_000_001, "李" * 400_000], ids=["ascii", "wide"])
def test_a_line_over_a_megabyte_is_refused_by_number(save, line):
    with pytest.raises(UserError, match="line 2 is over 1 MB"):
        list(read_lines(save(f"{'x' * 1_000_000}\r\n{line}\nb\n")))


def test_unequal_sides_give_both_counts_unless_the_surplus_is_blank(save):
    with pytest.raises(UserError, match=r"src has 2, .*tgt has 5"):
        list(read_aligned([save("a\nb\n", "src"), save("v\nw\n\ny\nz\n", "tgt")]))
    assert list(read_aligned([save("a\n\n \n", "src"), save("v\n", "tgt")])) == [("a", "v")]


def test_tsv_keeps_quotes_and_passes_over_blank_rows_and_extra_columns(save):
    path = save('"a\tsay "b"\tnote\n\n\t\t\nc \td\tmore\tand more\n')
    assert table(path) == [('"a', 'say "b"'), ("c", "d")]
    assert table(path, [3, 1]) == [("note", '"a'), ("more", "c")]


def test_a_tsv_header_picks_the_columns(save):
    assert table(save("id\tTarget\tSource\n1\tb\ta\n")) == [("a", "b")]
    assert table(save("My corpus\t\nsrc\ttgt\na\tb\n")) == [("a", "b")]
    assert table(save("DE\ten\nb\ta\n"), ["en", "de"]) == [("a", "b")]
    with pytest.raises(UserError, match="line 1 does not name the columns"):
        table(save("b\ta\n"), ["en", "de"])


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ('src,tgt\n"a, b","say ""c"""\n', None),
        ('\ufeffid;Target;Source;\r\n;;;\r\n1;"say ""c""";a, b;\r\n', None),
        ('"src"\t"tgt"\n"a, b"\t"say ""c"""\n', None),
        ('tgt,src\n"say ""c""","a, b"\n', [2, 1]),
        ('\nen, de\n"a,\nb", "say ""c"""', ["en", "de"]),
    ],
)
def test_a_header_tells_how_csv_is_read(save, content, columns):
    assert table(save(content), columns) == [("a, b", 'say "c"')]


@pytest.mark.parametrize("above", ["sep=;\n", ";\n\n;\n"])
def test_what_a_spreadsheet_writes_above_the_header_is_passed_over(save, above):
    assert table(save(f"{above}src;tgt\na;b\n")) == [("a", "b")]


def test_json_that_mentions_the_columns_names_is_not_csv(save):
    assert table(save('{"src": "a, source, target, b", "tgt": "c"}')) == [("a, source, target, b", "c")]


def test_a_column_past_the_end_of_csv_is_refused(save):
    with pytest.raises(UserError, match="has 2 columns"):
        table(save("src,tgt\na,b\n"), [1, 3])


@pytest.mark.parametrize(("content", "warns"), [("a\rb\r", True), ("a\rb\nc", False), ("a\r", False)])
def test_lines_that_end_in_cr_alone_get_a_warning(save, caplog, content, warns):
    list(read_lines(save(content)))
    assert ("CR alone" in caplog.text) == warns


def test_aligned_files_that_end_their_lines_in_cr_are_not_one_pair(save):
    with pytest.raises(UserError, match=r"src is a single line.*CR alone"):
        list(read_pairs(CorpusConfig(src=save("a\rb\r", "src"), tgt=save("c\rd\r", "tgt")), "data.train", "utf-8"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\rc\td\r", "CR alone"),
        ('[\n{"src": "a", "tgt": "b"}\n]', "one whole object a line"),
        ('// exported\n{"src": "a", "tgt": "b"}', "line 1 is not a JSON object"),
        ("a,b\nc,d\n", "line 1 .* if the file is CSV, make its first line the header src,tgt"),
        ("src,tgt\na, b,c\n", "line 2 has 3 column.*header 2; put a text that holds ','"),
        ("src,tgt\na\n", "line 2 has 1 column"),
        ('src,tgt\n"a,b\nc,d\n', "line 2 has a cell whose quotes do not enclose it"),
        ('src",tgt\na,b\n', "header of .* has stray quotes"),
    ],
)
def test_other_layouts_are_refused_with_the_cause(save, content, message):
    with pytest.raises(UserError, match=message):
        table(save(content))


def test_a_row_with_one_column_is_named(save):
    with pytest.raises(UserError, match="line 3 has 1 column"):
        table(save("a\tb\n\nc d\n"))


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"tgt": "c", "src": "a\nb", "id": 1}, None),
        ({"Source": "a b", "Target": "c"}, None),
        ({"translation": {"de": "c", "en": "a b"}}, ["en", "de"]),
    ],
)
def test_json_lines(save, record, columns):
    assert table(save(f"\n{json.dumps(record)}\n\n" * 2), columns) == [("a b", "c")] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"src": "a", ', "line 2 is not a JSON object"),
        ('["a", "b"]', "line 2 is not a JSON object"),
        ('{"de": "a", "en": "b"}', r"line 2 has the fields \['de', 'en'\].*data.train.columns"),
        ('{"src": ["a"], "tgt": "b"}', "line 2: source and target must be strings"),
        ('{"src": "\\ud83d", "tgt": "b"}', "line 2: source and target must be strings"),
    ],
)
def test_bad_json_lines_are_named(save, line, message):
    with pytest.raises(UserError, match=message):
        table(save('{"src": "a", "tgt": "b"}\n' + line))


@pytest.mark.parametrize(
    "keys", [{}, {"src": "a"}, {"src": "a", "tgt": "b", "path": "c"}, {"path": "c", "columns": [0, 1]}]
)
def test_a_corpus_needs_a_whole_description(keys):
    with pytest.raises(UserError, match=r"data\.train\."):
        check_corpus(CorpusConfig(**keys), "data.train")


def test_real_corpora_have_their_published_sizes(real_data):
    assert len(list(read_aligned([str(real_data / f"multi30k/train.{side}") for side in ("en", "de")]))) == 29_000
    assert len(table(str(real_data / "tatoeba/en-zh.train.tsv.gz"))) == 23_676
    assert len(list(read_aligned([str(real_data / f"ntrex/news.{side}") for side in ("en", "de", "zh")]))) == 1997
