import pytest
from fuzzing import fuzz

import nmt
from nmt.io.glossary import read_glossary

TERMS = [("dog", "Köter"), ("ice cream", "Eis, gefroren"), ('5" disk', "Diskette")]
SAVED = {
    "tsv": 'dog\tKöter\nice cream\tEis, gefroren\n5" disk\tDiskette',
    "csv": 'dog,Köter\r\nice cream,"Eis, gefroren"\r\n"5"" disk",Diskette\r\n',
    "semicolons": '\ufeffdog;Köter\r\nice cream;Eis, gefroren\r\n"5"" disk";Diskette\r\n;\r\n',
    "stated separator": 'sep=|\ndog|Köter\nice cream|Eis, gefroren\n5" disk|Diskette\n',
    "typed": '# pets\n dog , Ko\u0308ter \n\nice\xa0 cream, "Eis, gefroren" \n5" disk, Diskette\n',
    "notes": 'Source Term,TARGET,Note\ndog,Köter,"rude;\nvery"\nice cream,"Eis, gefroren",\n"5"" disk",Diskette,old\n',
    "columns by name": 'id\ttarget\tsource\n1\tKöter\tdog\n2\tEis, gefroren\tice cream\n3\tDiskette\t5" disk\n',
    "languages": 'en-US\tDE\ndog\tKöter\nice cream\tEis, gefroren\n5" disk\tDiskette\n',
    "title and margin": "\tOur terms\t\n\t\t\n\tEnglish\tDeutsch\n"
    '\tdog\tKöter\n\tice cream\tEis, gefroren\n\t5" disk\tDiskette',
    "codes in each row": 'dog,Köter,EN,DE\nice cream,"Eis, gefroren",EN,DE\n"5"" disk",Diskette,EN,DE',
    "commas in comments": '# a, b\n# c, d\n# e, f\ndog\tKöter\tnoun, m.\nice cream\tEis, gefroren\n5" disk\tDiskette',
    "numbered": 'No.;English term;German term\n1;dog;Köter\n2;ice cream;Eis, gefroren\n3;"5"" disk";Diskette',
    "a form above": 'Client:\tACME\nTarget\tSource\nKöter\tdog\nEis, gefroren\tice cream\nDiskette\t5" disk',
    "some quotes": '"dog"\tKöter\nice cream\t"Eis, gefroren"\n5" disk\tDiskette',
    "margin": '\tdog\tKöter\n\tice cream\tEis, gefroren\n\t5" disk\tDiskette',
}


def read(tmp_path, content):
    (path := tmp_path / "terms").write_bytes(content.encode() if isinstance(content, str) else content)
    return [entry[:2] for entry in read_glossary(str(path))]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_terms(tmp_path, name):
    assert read(tmp_path, SAVED[name]) == TERMS


@pytest.mark.parametrize("pair", [("AI", "KI"), ("English", "Englisch"), ("source", "Quelle"), ("#1", "Nr. 1")])
def test_a_first_row_that_only_resembles_a_header_is_a_term(tmp_path, pair):
    assert read(tmp_path, "\t".join(pair)) == [pair]


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize(
    "rows",
    [
        [("it", "es"), ("dog", "Hund")],
        [("He", "El"), ("dog", "perro")],
        [("he", "er"), ("it", "es"), ("en", "de")],
        [("dog", "Hund"), ("cat", "Katze"), ("French", "German"), ("ox", "Ochse")],
        [("dog", "Hund"), ("original", "translation")],
    ],
)
def test_words_that_could_head_a_column_are_terms(tmp_path, rows, separator):
    assert read(tmp_path, "\n".join(map(separator.join, rows))) == rows


@pytest.mark.parametrize(
    "rows",
    [
        [("inch", '"'), ("quote", '"')],
        [("dog", "Hund"), ("inch", '"'), ("cat", "Katze"), ("quote", '"')],
        [("inch", '"'), ('"', "Zoll")],
        [('"', '"'), ('"Big" Ben', "Ben")],
    ],
)
def test_a_lone_quote_in_tsv_is_a_term(tmp_path, rows):
    assert read(tmp_path, "\n".join(map("\t".join, rows))) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("dog\tHund\ncat\n", "line 2 has 1 column"),
        ("dog\tHund\ncat\t\n", "line 2 has no target term"),
        ("dog,Hund\n\n,Katze\n", "line 3 has no source term"),
        ("dog Hund\n", "separate source and target by a tab"),
        ("", "no row of two terms"),
        ("source,target\n", "a header and no terms"),
        ("dog;Hund, der\n", "either may separate"),
        ('dog,Hund\ncat,"Katze\nox,Ochse\n', "line 2 has a cell whose quotes"),
        ("dog,Hund\rcat,Katze\r", "CR alone"),
        ("dog,Köter".encode("cp1252"), "line 1 is not utf-8"),
        ("dog\tHund".encode("utf-16"), "save it as UTF-8$"),
        ("ID,Bokmål,Nynorsk\n1,ikke,ikkje\n2,jeg,eg", "holds only numbers"),
        ("Term,Part of speech,German\ndog,noun,Köter", "may be a header"),
        ("English,French,German\ndog,chien,Köter", "names 3 languages"),
        ("dog\tHund".encode("utf-16-le"), "looks like UTF-16"),
        ("dog,Hund\nSmith, John,Schmidt\n", "line 2 has 3 column"),
        ("Smith,John,Schmidt\nDoe,Jane,Müller\ndog,Hund\n", "line 1 has 3 column"),
        ("Smith, John,Schmidt\n", "line 1 may have ',' within a term"),
        ("source,target,note\nSmith, John,Schmidt\n", "line 2 may have ',' within a term"),
        ('inch,"\nquote,"\n', "line 1 opens a quote that runs into the next row"),
        ("Made by\tJane\n\nEnglish\tGerman\ndog\tHund\n", "line 3 looks like a header, but line 1 like a row"),
        (f"dog\t{'a' * 201}", "over 200 characters"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_error_names_its_cause(tmp_path, content, message):
    with pytest.raises(nmt.UserError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["tsv", "notes", "title and margin"])
def test_a_corrupted_file_gives_a_translation_or_an_error(translator, tmp_path, name):
    (path := tmp_path / "terms").write_text(SAVED[name], encoding="utf-8")
    fuzz(path, lambda: translator.translate(["dog"], glossary=path, beam=2), 40)
