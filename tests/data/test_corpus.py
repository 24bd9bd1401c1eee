"""Reading a corpus from TSV, CSV, JSON Lines and aligned files."""

import json

import pytest

from nmt import CorpusConfig, UserError
from nmt.data.corpus import check_corpus, read_pairs
from nmt.io.lines import read_lines, zip_lines


def table(path, columns=None):
    return list(read_pairs(CorpusConfig(path=path, columns=columns), "data.train", "utf-8"))


def test_tsv_keeps_quotes_and_skips_blank_rows_and_extra_columns(save):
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
def test_the_header_determines_how_csv_is_read(save, content, columns):
    assert table(save(content), columns) == [("a, b", 'say "c"')]


@pytest.mark.parametrize("above", ["sep=;\n", ";\n\n;\n"])
def test_what_a_spreadsheet_writes_above_the_header_is_skipped(save, above):
    assert table(save(f"{above}src;tgt\na;b\n")) == [("a", "b")]


def test_json_that_mentions_the_columns_names_is_not_csv(save):
    assert table(save('{"src": "a, source, target, b", "tgt": "c"}')) == [("a, source, target, b", "c")]


def test_a_column_past_the_end_of_csv_is_rejected(save):
    with pytest.raises(UserError, match="has 2 columns"):
        table(save("src,tgt\na,b\n"), [1, 3])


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
def test_other_formats_are_rejected_with_the_cause(save, content, message):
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
    "options", [{}, {"src": "a"}, {"src": "a", "tgt": "b", "path": "c"}, {"path": "c", "columns": [0, 1]}]
)
def test_a_corpus_needs_consistent_options(options):
    with pytest.raises(UserError, match=r"data\.train\."):
        check_corpus(CorpusConfig(**options), "data.train")


def test_real_corpora_have_their_published_sizes(real_data):
    for stem, sides, size in [("multi30k/train", ("en", "de"), 29_000), ("ntrex/news", ("en", "de", "zh"), 1997)]:
        paths = [str(real_data / f"{stem}.{side}") for side in sides]
        assert len(list(zip_lines([read_lines(path) for path in paths], paths))) == size
    assert len(table(str(real_data / "tatoeba/en-zh.train.tsv.gz"))) == 23_676
