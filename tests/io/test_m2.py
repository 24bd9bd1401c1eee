import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmt
from nmt.data.corpus import read_pairs
from nmt.io.m2 import AnnotatedSentence, GoldEdit, annotate, format_m2, parse_m2
from nmt.metrics.maxmatch import max_match

FILE = """S She walk to the home .
A 1 2|||Vform|||walked||went|||REQUIRED|||-NONE-|||0
A 2 4|||Prep|||-NONE-|||REQUIRED|||-NONE-|||0
A -1 -1|||noop|||-NONE-|||REQUIRED|||-NONE-|||1
A 5 5|||Other|||now|||REQUIRED|||-NONE-|||2
A 9 10|||Other|||lost|||REQUIRED|||-NONE-|||2

S Nothing to fix .

S A a cat
A 1 2|||Det||||||REQUIRED|||-NONE-|||0
A 1 2|||Det||||||REQUIRED|||-NONE-|||1
"""
PAIRS = [
    ("She walk to the home .", "She walked home ."),
    ("She walk to the home .", "She walk to the home ."),
    ("She walk to the home .", "She walk to the home now ."),
    ("Nothing to fix .", "Nothing to fix ."),
    ("A a cat", "A cat"),
]


def pairs_of(content, tmp_path, **options):
    (tmp_path / "corpus").write_bytes(content.encode())
    rows = read_pairs(nmt.CorpusConfig(path=str(tmp_path / "corpus"), **options), "data.train", "utf-8")
    return [(source, target) for source, *targets in rows for target in targets]


def test_annotators_alternatives_and_noops():
    first, second, _ = parse_m2(FILE.split("\n"), "file")
    fixes = (GoldEdit(1, 2, ("walked", "went")), GoldEdit(2, 4, ("",)))
    assert first.annotators == (fixes, (), (GoldEdit(5, 5, ("now",)),))
    assert second == AnnotatedSentence("Nothing to fix .", ((),))


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n"),
        "\n\n" + FILE.replace("\n", " \n\n"),
        FILE.replace("\n\n", "\n")[:-1],
    ],
)
def test_each_different_correction_is_a_pair_however_the_file_was_saved(content, tmp_path):
    assert pairs_of(content, tmp_path) == PAIRS


@pytest.mark.parametrize("kind", ["Um", "UNK"])
@pytest.mark.parametrize("correction", ["", "-NONE-", "a guess"])
def test_an_edit_that_only_detects_an_error_is_not_applied_and_maxmatch_counts_it(tmp_path, kind, correction):
    edits = [f"A 0 3|||{kind}|||{correction}", "A 1 2|||SVA|||goes"]
    content = "S He go thing .\n" + "".join(f"{edit}|||REQUIRED|||-NONE-|||0\n" for edit in edits)
    assert pairs_of(content, tmp_path) == [("He go thing .", "He goes thing .")]
    gold = list(parse_m2(content.split("\n"), "file"))
    assert list(parse_m2(format_m2(gold[0]).split("\n"), "stored")) == gold
    assert max_match(["He goes thing ."], gold) == (1, 1, 2)  # m2scorer drops only noop


def test_a_table_that_starts_with_s_is_still_a_table(tmp_path):
    assert pairs_of("S one\teins\nS two\tzwei\n", tmp_path) == [("S one", "eins"), ("S two", "zwei")]


@pytest.mark.parametrize("line", ["A 1|||x|||y|||REQUIRED|||-NONE-|||0", "A 2 1|||x|||y|||R|||-|||0", "stray text"])
def test_a_bad_line_is_named(line, tmp_path):
    with pytest.raises(nmt.UserError, match="line 13"):
        pairs_of(FILE + line, tmp_path)


TEXTS = st.lists(st.sampled_from(["a", "b", "|", "a|", "-NONE-", "S", "A", "é"]), max_size=6).map(" ".join)


@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=3))
def test_written_edits_read_back_and_give_the_corrections(source, corrections):
    (read,) = parse_m2(format_m2(annotate(source, corrections)).split("\n"), "file")
    assert read.corrected() == corrections
