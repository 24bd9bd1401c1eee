"""TMX as a corpus."""

import gzip
import tracemalloc

import pytest

import nmt
from nmt.data.config import CorpusConfig
from nmt.data.corpus import read_pairs
from nmt.errors import UserError

PAIR = ("A dog.", "Ein großer Hund.")


def tu(**texts):
    variants = (f'<tuv xml:lang="{code.replace("_", "-")}"><seg>{text}</seg></tuv>' for code, text in texts.items())
    return f'<tu><prop type="x">Not text</prop>{"".join(variants)}</tu>\n'


def tmx(*units, srclang="en-US", encoding="UTF-8", doctype='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'):
    head = f'<?xml version="1.0" encoding="{encoding}"?>\n{doctype}\n<tmx version="1.4"><header srclang="{srclang}"/>'
    return f"{head}<body>\n{''.join(units)}</body></tmx>\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.tmx", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_pairs(CorpusConfig(path=str(tmp_path / name), **options), "data.train", "utf-8"))

    return read


@pytest.mark.parametrize(
    ("declared", "actual"),
    [
        ("UTF-8", "utf-8-sig"),
        ("UTF-16", "utf-16"),
        ("UTF-16", "utf-16-be"),
        ("UTF-16", "utf-8"),
        ("ISO-8859-1", "latin-1"),
    ],
)
def test_encodings_and_compression(read, declared, actual):
    content = tmx(*[tu(DE_DE=PAIR[1], EN_US=PAIR[0])] * 1000, encoding=declared).replace("\n", "\r\n").encode(actual)
    assert read(content) == read(gzip.compress(content), "A.TMX.gz") == [PAIR] * 1000


def test_it_is_detected_without_its_suffix(read):
    assert read(tmx(tu(en=PAIR[0], de=PAIR[1])), "memory") == [PAIR]


def test_native_codes_are_not_text(read):
    source = (
        '<bpt i="1">&lt;a title="<sub>Tip</sub>"></bpt>Salt<ept i="1">&lt;/a></ept> &amp;\n <hi>oil</hi><ph>\\n</ph>too'
    )
    assert read(tmx(tu(en=source, de='<it pos="begin">{\\b</it>Salz&#x1E;auch'))) == [("Salt & oil too", "Salz auch")]


@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ({"columns": ["de", "en"]}, [("d", "e")]),
        ({"target_lang": "pt"}, [("e", "b"), ("e2", "p")]),
        ({"target_lang": "pt-PT"}, [("e2", "p")]),
        ({"source_lang": "German", "target_lang": "pt_BR"}, [("d", "b")]),
    ],
)
def test_options_choose_the_languages(read, options, pairs):
    assert read(tmx(tu(en_US="e", de="d", pt_BR="b"), tu(en_US="e2", pt_PT="p")), **options) == pairs


def test_the_direction_can_be_reversed(read):
    content = tmx(tu(en_US="e", de="d"))
    assert read(content, target_lang="en") == read(content, source_lang="de") == [("d", "e")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (tmx(tu(en="e", de="d"), tu(en="e", fr="f")), {}, r"languages are en, de, fr, .* data.train.columns=\[en,de\]"),
        (tmx(tu(en="e", de="d"), srclang="*all*"), {}, "which language is the source"),
        (tmx(tu(en="e", de="d")), {"target_lang": "fr"}, "no unit in both en-us and fr"),
        (tmx(tu(en="e", de="d")), {"columns": [1, 2]}, "takes two languages"),
        (tmx(tu(en="e & f", de="d")), {}, "line 4: this is not valid XML"),
        (tmx(tu(en="e", de="d"))[:-10], {}, "line 5: this is not valid XML"),
        (tmx(tu(en="e", de="ß")).encode("latin-1"), {}, "line 4: .*save it as UTF-8"),
        ("<map/>", {}, "not TMX"),
    ],
    ids=range(8),
)
def test_errors(read, content, options, message):
    with pytest.raises(UserError, match=message):
        read(content, **options)


def test_no_external_entity_is_loaded(read, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("private")
    with pytest.raises(UserError, match="external entity"):
        read(tmx(tu(en="&e;", de="d"), doctype=f'<!DOCTYPE tmx [<!ENTITY e SYSTEM "{secret.as_uri()}">]>'))


def test_memory_is_flat(tmp_path):
    (path := tmp_path / "a.tmx").write_text(tmx(*[tu(en="word " * 400, de="Wort " * 400)] * 1000).replace("\n", ""))
    pairs = read_pairs(CorpusConfig(path=str(path)), "data.train", "utf-8")
    next(pairs)  # loads the tables of languages
    tracemalloc.start()
    count, (_, peak) = sum(1 for _ in pairs), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 999 and peak < path.stat().st_size / 4


def test_cleaning_reads_it(tmp_path):
    kept, tested = ("The dog runs in the park.", "Der Hund rennt im Park."), ("A man sings a song.", "Ein Mann singt.")
    (tmp_path / "a.tmx").write_text(tmx(*(tu(en=en, de=de, fr="Oui.") for en, de in (kept, tested))))
    (tmp_path / "test.tmx").write_text(tmx(tu(en=tested[0], de=tested[1])), "utf-16")
    paths = {"output": tmp_path / "out.tsv", "test_sets": tmp_path / "test.tmx"}
    nmt.clean(tmp_path / "a.tmx", source_lang="en", target_lang="de", **paths)
    assert paths["output"].read_text().splitlines()[-1:] == ["\t".join(kept)]
