import gzip
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import nmt
from nmt.documents import command

DOG, CAT = "The dog runs.", "The cat sleeps."
XLIFF = '<xliff version="2.0" srcLang="en"><file><unit><segment><source>café</source></segment></unit></file></xliff>'
PAGE = "<h1>{}</h1>\r\n<pre>The dog</pre>\r\n<p>{}</p>"


@pytest.fixture
def translate(run, trained):
    return lambda *options, **flags: run(
        "translate", f"model={trained}", "devices=cpu", "precision=fp32", *options, **flags
    )


@pytest.fixture
def refuse(run):
    """The model does not exist, so the error must come before it is loaded."""
    return lambda *options: run("translate", "model=./absent", *options, fails=True)


@pytest.fixture(scope="module")
def german(translator):
    return translator.translate([DOG, CAT])


def write_tree(folder, files):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def read_tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(("bom", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-be")])
def test_a_page_keeps_its_line_endings_and_bom_and_becomes_utf8(translate, save, german, bom, encoding):
    path = save(f"{bom}{PAGE.format(DOG, CAT)}".encode(encoding), "page.HTML")
    translate(f"input={path}", "output=out.html", f"encoding={encoding.removesuffix('-be')}")
    assert Path("out.html").read_bytes() == (bom + PAGE.format(*german)).encode()


def test_a_compressed_page_goes_to_standard_output(translate, save, german):
    path = save(gzip.compress(PAGE.format(DOG, CAT).encode()), "page.html.gz")
    assert translate(f"input={path}").split() == PAGE.format(*german).split()


@pytest.mark.slow
def test_a_page_can_be_piped(trained, german):
    argv = [sys.executable, "-m", "nmt.cli.translate", f"model={trained}", "precision=fp32", "input_format=html"]
    result = subprocess.run(argv, input=PAGE.format(DOG, CAT).encode(), capture_output=True, check=True)
    assert result.stdout == PAGE.format(*german).encode()


def test_input_format_text_reads_any_file_line_by_line(translate, save, german):
    assert translate(f"input={save(DOG, 'a.json')}", "input_format=text") == german[0] + "\n"


def test_stats_and_warnings_cover_the_document(translate, translator, save, caplog):
    save(PAGE.format(DOG, CAT) + f"<p>{DOG}</p>", "a.html"), save("baker\tBäcker\n", "terms.tsv")
    translate("input=a.html", "stats=stats.json", "max_output_length=2", "glossary=terms.tsv")
    stats = json.loads(Path("stats.json").read_text())
    assert (stats["sentences"], stats["target_tokens"]) == (2, 4) and stats["seconds"] > 0
    assert "truncated in 3 (first in a.html, at 'The dog runs.')" in caplog.text
    assert "No source term of terms.tsv" in caplog.text


def test_a_glossary_applies(translate, save, caplog):
    save(f"# {DOG}\n", "a.md"), save("dog\tKatze\n", "terms.tsv")
    assert "Katze" in translate("input=a.md", "glossary=terms.tsv") and "No source term" not in caplog.text


@pytest.mark.parametrize(
    "option",
    ["nbest=2", "target=a.md", "target_prefixes=a.md", "target_prefix=Der", "factors=a.md", "raw=true", "format=diff"],
)
def test_an_option_for_lines_is_refused(refuse, save, option):
    message = refuse(f"input={save(DOG, 'a.md')}", option)
    assert f" {option.partition('=')[0]} works on lines" in message and "input_format=text" in message


def test_torchrun_is_refused(refuse, save, monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.setenv(name, "2")
    assert "torchrun shares out lines" in refuse(f"input={save(DOG, 'a.md')}")


@pytest.mark.parametrize(
    ("content", "options", "parts"),
    [
        ('{\n"a": b}', [], ["a.json, line 2: ", "input_format=text"]),
        ('{"src": "a", "tgt": "b"}\n' * 3, [], ["JSON Lines", "input_format=table"]),
        ("{}", ["columns=[1,2]"], ["columns works on lines", "input_format=table"]),
        (b'{\n"a": "\xe9"}', [], ["a.json, line 2 is not utf-8", "encoding="]),
        ('{"a": "b"}'.encode("utf-16-le"), [], ["looks like UTF-16"]),
        ('{"a": "b"}'.encode("utf-16"), [], ["looks like UTF-16", "encoding=utf-16"]),
        ('{"a": "b"}'.encode("utf-32"), ["encoding=utf-16"], ["not utf-16 text, and looks like UTF-32"]),
        ("{}", ["encoding=utf-9"], ["unknown encoding"]),
        ("{}", ["output=a.json"], ["same file as input"]),
        ("{}" + " " * 100, [], ["too large"]),
    ],
)
def test_a_bad_file_gets_one_line_and_no_output(refuse, save, monkeypatch, content, options, parts):
    monkeypatch.setattr(command, "MAX_DOCUMENT_BYTES", 100)
    save(content, "a.json")
    message = refuse("input=a.json", "output=out.json", *options)
    assert all(part in message for part in parts) and list(read_tree(".")) == ["a.json"]


def test_a_folder_is_translated_and_its_other_files_are_copied(translate, german, caplog):
    def site(dog, cat):
        return {
            "index.html": PAGE.format(dog, cat),
            "a/b/c.MD": f"# {dog}\n",
            "a/d.txt": f"{cat}\r\n\n{dog}",
            "e.md": "",
        }

    others = {"a/logo.png": b"\x89PNG\xff", "style.css.gz": gzip.compress(b"p {}")}
    write_tree("en", site(DOG, CAT) | others | {".git/a.json": "{", ".b.json": "{"})
    Path("en/link.md").symlink_to("a/b/c.MD"), Path("en/a/loop").symlink_to(".."), Path("en/broken.md").symlink_to("x")
    translate("input=en", "output=out/de", "stats=stats.json")
    write_tree("expected", site(*german) | others | {"link.md": f"# {german[0]}\n"})
    assert read_tree("out/de") == read_tree("expected")
    assert json.loads(Path("stats.json").read_text())["sentences"] == 2
    assert all(name in caplog.text for name in ("2 hidden", "en/a/loop", "en/broken.md"))


def test_in_a_folder_input_format_selects_the_files(translate, german):
    write_tree("en", {"a.md": DOG, "package.json": "{ // not JSON"})
    translate("input=en", "output=en/de", "input_format=markdown")
    assert read_tree("en/de") == {"a.md": german[0].encode(), "package.json": b"{ // not JSON"}


def test_every_bad_file_of_a_folder_is_named_before_anything_is_written(refuse, caplog):
    write_tree("en", {"a.md": DOG, "b.json": "{\n]", "c/d.txt": b"\xff"})
    assert "2 files cannot be read" in refuse("input=en", "output=de") and not Path("de").exists()
    assert "en/b.json, line 2: " in caplog.text and "en/c/d.txt, line 1 " in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("output=-", "give output=FOLDER"),
        ("output=en/a.md", "give output=FOLDER"),
        ("output=en", "holds the input en/a.md"),
        ("output=en/sub", "holds the input en/sub/a.md"),
        ("output=linked", "same file as input en/sub/a.md"),
        ("output=de stats=en/a.md", "same file as input en/a.md"),
        ("output=de stats=de/a.md", "same file as stats"),
        ("output=model", "belongs to the model"),
        ("output=de input_format=table", "reads one file"),
        ("output=de input_format=po", "must end in .po, .pot"),
    ],
)
def test_a_folder_never_overwrites_an_input_or_a_model(refuse, options, message):
    write_tree("en", {"a.md": DOG, "sub/a.md": CAT, "config.json": "{}"})
    write_tree(".", {"model/config.json": "{}", "model/model.safetensors": "", "linked/b.md": ""})
    os.link("en/sub/a.md", "linked/a.md")
    before = read_tree(".")
    assert message in refuse("input=en", *options.split()) and read_tree(".") == before


@pytest.mark.parametrize("encoding", ["UTF-16", "UTF-16BE", "ISO-8859-1"])
def test_xliff_is_read_in_the_encoding_that_it_declares(translate, save, encoding):
    save(f'<?xml version="1.0" encoding="{encoding}"?>{XLIFF}'.encode(encoding), "a.xlf")
    translate("input=a.xlf", "output=out.xlf")
    root = ElementTree.parse("out.xlf")
    assert root.findtext(".//source") == "café" and root.findtext(".//target")


def test_tmx_is_refused_unless_it_is_to_be_read_as_text(translate, refuse, save, german):
    assert "a.TMX is a translation memory" in refuse(f"input={save(DOG, 'a.TMX')}")
    assert translate("input=a.TMX", "input_format=text") == german[0] + "\n"


def test_target_lang_names_the_language_of_a_document_though_the_model_takes_none(translate, translator, save, caplog):
    assert 'trgLang="de"' in nmt.translate_document(translator, XLIFF, "xliff", target_lang="de")
    assert 'trgLang="de"' in translate(f"input={save(XLIFF, 'a.xlf')}", "target_lang=de")
    assert "trgLang" not in translate("input=a.xlf") and "a.xlf: XLIFF 2 requires trgLang" in caplog.text


def test_a_model_with_one_target_language_names_it(run, trained_copy, caplog):
    config = trained_copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_lang": "de", "checksum": None}))
    write_tree("en", {"a.xlf": XLIFF, "b.po": 'msgid ""\nmsgstr "Language: en\\n"\n'})
    run("translate", f"model={trained_copy}", "input=en", "output=de")
    assert 'trgLang="de"' in Path("de/a.xlf").read_text() and "en/b.po: it declares the language en" in caplog.text
    assert 'trgLang="de"' in run("translate", f"model={trained_copy}", "input=en/a.xlf")
    with nmt.Translator.load(trained_copy) as translator:
        assert 'trgLang="de"' in nmt.translate_document(translator, XLIFF, "xliff")
