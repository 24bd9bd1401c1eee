"""The rules of docs/data.md for tables. Python's csv module and the plain split are the oracles."""

import csv
import gzip
import io
import random
from itertools import count, islice
from string import ascii_letters

import pytest

from nmt import CorpusConfig, UserError
from nmt.data.corpus import read_pairs
from nmt.io.pairs import is_table, parse_pairs

PAIRS = [(f"A dog runs {n} miles.", f"Ein Hund läuft {n} Meilen.") for n in range(30)]


def text_of(rows, separator="\t"):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def written(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, columns=None):
        (tmp_path / "file").write_bytes(content.encode())
        return list(read_pairs(CorpusConfig(path=str(tmp_path / "file"), columns=columns), "data.train", "utf-8"))

    return read


@pytest.mark.parametrize(
    ("header", "before"),
    [
        ("score\tsrc\ttgt", "0.{}"),
        ("\ten\tde", "{}"),
        ("id\tEnglish\tGerman", "s{}"),
        ("No.\tSource text\tTranslation", "{}."),
    ],
)
@pytest.mark.parametrize("separator", "\t,;")
def test_a_header_finds_the_text_beside_numbers(read, header, before, separator):
    rows = [header.split("\t"), *((before.format(n), *pair) for n, pair in enumerate(PAIRS))]
    assert read(text_of(rows, separator)) == read(text_of(rows, separator), [2, 3]) == PAIRS


IDS = ["{}", "1.0{}", "-{}e-3", "doc7#{}", "2024-01-{}", "2024-01-02 10:{} UTC", "https://a.org/{}", "menu.{1}{1}"]


@pytest.mark.parametrize("other", [*IDS, "train", "news commentary", "A", "新闻"])
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("header", [[], [("", "eng", "deu")]])
def test_a_column_that_is_not_text_is_never_trained_on(read, other, index, header):
    rows = ((*pair[:index], other.format(n, ascii_letters[n]), *pair[index:]) for n, pair in enumerate(PAIRS))
    content = text_of([*header, *rows])
    with pytest.raises(UserError, match=rf"column {index + 1} of .* holds only .*data\.train\.columns="):
        read(content)
    assert read(content, [2 - index, 3])[len(header) :] == PAIRS


def test_a_source_and_target_that_are_languages_are_not_the_text(read):
    content = text_of([("source", "target", "text", "translated"), *(("en", "de", *pair) for pair in PAIRS)])
    with pytest.raises(UserError, match=r"column 1 of .* holds only labels"):
        read(content)
    assert read(content, ["text", "translated"]) == PAIRS


@pytest.mark.parametrize(
    "rows",
    [
        [("Run", target, "CC-BY") for _, target in PAIRS],
        [("Run!", target, f"by {source}") for source, target in PAIRS],
        [(source, "positive") for source, _ in PAIRS],
        [("%", "Prozent", "a sign"), ("&", "und", "a word"), ("😀", "froh", "a face")],
    ],
)
def test_repeated_texts_and_symbols_are_text(read, caplog, rows):
    assert read(text_of(rows)) == [row[:2] for row in rows]
    assert not caplog.text


@pytest.mark.parametrize("first", [("A cat sleeps.", ""), ("", "Eine Katze."), ("[Music]", "")])
def test_a_first_row_with_one_side_is_no_title(read, first):
    assert read(text_of([first, *PAIRS])) == [first, *PAIRS]


def test_row_numbers_that_the_header_leaves_out_are_not_text(read):
    with pytest.raises(UserError, match=r"column 1 of .* holds only numbers"):
        read(text_of([("src", "tgt"), *((n, *pair) for n, pair in enumerate(PAIRS))]))


def test_two_columns_are_the_pair_even_if_one_is_numbers(read, caplog):
    assert read("1\tone\n2\ttwo\n") == [("1", "one"), ("2", "two")]
    assert "holds only numbers" in caplog.text


def test_languages_in_every_row_are_no_header(read):
    codes = [("en", "de"), ("en", "sw"), ("fr", "de")] * 10
    assert read(text_of((*pair, *two) for pair, two in zip(PAIRS, codes, strict=True))) == PAIRS


@pytest.mark.parametrize("extra", [(), ("",), ("CC-BY 2.0, by Tom",)])
@pytest.mark.parametrize("index", [0, 7, 1500])
@pytest.mark.parametrize("header", [[], [("src", "tgt")]])
def test_a_row_with_a_stray_tab_is_skipped_and_reported(read, caplog, extra, index, header):
    rows = [(*pair, *extra) for pair in PAIRS * 60]
    rows.insert(index, ("A cat\tsleeps.", "Eine Katze schläft.", *extra))
    content, number = text_of(header + rows), len(header) + index + 1
    assert read(content) == PAIRS * 60
    assert "1 row(s) of" in caplog.text and f"line {number}." in caplog.text
    with pytest.raises(UserError, match=f"line {number} has more columns"):  # a reference cannot lose a row
        list(parse_pairs(iter(content.splitlines()), "ref", None, None))


@pytest.mark.parametrize(("header", "every", "empty"), [([], 3, ()), ([], 30, ("",)), ([("src", "tgt", "n")], 30, ())])
def test_notes_on_some_rows_are_no_stray_tabs(read, header, every, empty):
    rows = [(*pair, *(empty if n % every else ("a note",))) for n, pair in enumerate(PAIRS)]
    assert read(text_of(header + rows)) == PAIRS


@pytest.mark.parametrize("header", [[], [("src", "tgt")]])
def test_an_appended_corpus_with_notes_loses_only_its_stray_tabs(read, caplog, header):
    noted = [(*pair, "CC-BY") for pair in PAIRS]
    assert read(text_of([*header, *PAIRS * 40, *noted, ("A", "cat.", "Eine Katze.", "CC-BY"), *noted])) == PAIRS * 42
    assert caplog.text.count("ignored as notes") == 1 and "1 row(s) of" in caplog.text


@pytest.mark.parametrize("title", ["My corpus", "My corpus, 2024; draft", '"Big" corpus,,\n,,', "# a\n# b"])
@pytest.mark.parametrize("separator", "\t,;")
def test_a_title_above_the_header_is_skipped(read, caplog, title, separator):
    assert read(f"{title}\n" + text_of([("source", "target"), *PAIRS], separator)) == PAIRS
    assert "skipped as a title" in caplog.text


def test_a_title_with_a_comma_may_stand_above_languages(read):
    assert read("My corpus, 2024\n" + text_of([("en", "de"), *PAIRS], ",")) == PAIRS


def test_the_header_of_a_second_file_is_no_pair(read):
    assert read(text_of([("src", "tgt"), *PAIRS]) * 2) == PAIRS * 2


@pytest.mark.parametrize("seed", range(40))
def test_what_a_spreadsheet_writes_is_read_back(read, seed):
    rng = random.Random(seed)
    words = ["dog", "Köter", "a,", "b;", '"', '"so"', '5"', "x\ty", "x\nz"]
    pairs = [tuple("a " + " ".join(rng.choices(words, k=rng.randrange(1, 4))) for _ in "st") for _ in range(20)]
    pairs = [pair for pair in pairs if not any("\t" in text and "\n" in text for text in pair)]
    pairs = PAIRS * rng.choice([0, 50]) + pairs  # the first quote may come late
    separator, quoting = rng.choice("\t\t,;"), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    header = [("src", "tgt")] * (separator != "\t" or seed % 2)
    content = written(header + pairs, delimiter=separator, quoting=quoting)
    assert read(content) == [tuple(text.replace("\n", " ") for text in pair) for pair in pairs]


def test_excels_quotes_around_commas_are_removed(read, caplog):
    caplog.set_level("INFO", "nmt")
    pairs = [("Yes, sir.", "Jawohl."), ("No.", "Nein."), ("Go, Tom.", "Los, Tom.")]
    assert read(text_of([f'"{text}"' if "," in text else text for text in pair] for pair in pairs)) == pairs
    assert "are removed" in caplog.text


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hello."', '"Hallo."')] * 3,
        [('"Hello, Tom."', '"Hallo, Tom."')],
        [('"Go," he said.', '"Los", sagte er.')],
        [('"He left.', '"Er ging.'), ('Then he came."', 'Dann kam er."')],
        [("inch", '"'), ('"', "Zoll")],
        [('"When?" "Now."', '"几点?""现在。"')],
    ],
)
def test_quotes_of_real_text_stay(read, caplog, rows):
    assert read(text_of(PAIRS + rows + PAIRS)) == PAIRS + rows + PAIRS
    assert not caplog.text


def test_a_bare_comma_above_shows_that_quotes_around_commas_are_text(read):
    rows = [("Well, he said:", "Nun, er sagte:"), ('"Go, Tom."', '"Los, Tom."'), ('"Now, please."', '"Jetzt, bitte."')]
    assert read(text_of(rows)) == rows


def test_a_spreadsheets_row_among_plain_ones_is_reported(read, caplog):
    rows = [('Say "a".', 'Sag "a".')] * 2 + [('"Say ""b""."', "Sag b.")]
    assert read(text_of(rows)) == rows
    assert "line 3 is quoted as spreadsheets do it" in caplog.text


def test_rows_stream():
    lines = (f'A "dog" runs {n}.\tEin Hund läuft.' for n in count())
    assert len(list(islice(parse_pairs(lines, "endless", None, None), 5000))) == 5000


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a b\tc d\ne\tf", True),
        ("A title\nsource,target\na,b", True),
        ('en,de\n"Yes, sir.","Ja,\nHerr."\nNo.,Nein.', True),
        ('{"src": "a", "tgt": "b"}', True),
        ("One.\nTwo\tthree.\nFour, five.", False),
        ("\tAn indent.\n\tAnother.", False),
        ("{name} has mail.", False),
        ("He speaks three languages, English, French, and more of them.", False),
    ],
)
def test_pairs_are_distinguished_from_sentences(content, expected):
    assert is_table(content.split("\n")) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tatoeba/en-zh.train", "tatoeba/en-de.train", "wmt-news/train", "wmt-news/dev"])
def test_real_corpora_are_their_first_two_columns_from_any_line_on(real_data, caplog, name):
    lines = gzip.decompress((real_data / f"{name}.tsv.gz").read_bytes()).decode().removesuffix("\n").split("\n")
    for start in range(0, len(lines), 997):
        part = lines[start : start + 1100]
        pairs = parse_pairs(iter(part), name, None, None)
        assert list(pairs) == [tuple(map(str.strip, line.split("\t")[:2])) for line in part]
    assert not caplog.text
