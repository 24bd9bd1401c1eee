"""Check that real documents survive translation, and time HTML against plain text. Each of two flags selects a test.

--files translates every document in the given folders with two stand-ins for a model: one returns its input, and the
other writes it in capitals, so that every text unit is written anew. A file counts as kept if a parser reads
the same structure and text from it afterwards, apart from letter case and spacing. With --model, each PO
file is also emptied, filled by the model and given to `msgfmt --check`, with its fuzzy entries.

--speed times HTML pages, from their markup to their translated markup, against the same distinct text units without
their tags, as plain lines. It needs --model.
"""

import json
import re
import shutil
import subprocess
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from html import unescape
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from xml.etree import ElementTree

import nmt
from nmt.decode.config import DOCUMENT_FORMATS
from nmt.documents.command import MAX_DOCUMENT_BYTES
from nmt.documents.formats import format_of
from nmt.documents.stream import DocumentStream, Source
from nmt.io.lines import read_text
from tools.bench.measure import REPEATS, flag, median_rates, per_second, print_rates, print_table, processor

FLAGS = [
    flag("--files", help="folders or files of any format", nargs="+", type=Path),
    flag("--speed", help="HTML pages, or folders of them", nargs="+", type=Path),
    flag("--model"),
    flag("--target-lang", help="such as de, which t5-small needs"),
    flag("--precision", "int8"),
    flag("--entries", 100, "of each PO file, for the model to fill"),
    REPEATS,
]
STAND_INS = {"returning its input": str, "in capitals": lambda line: re.sub("[a-z]+", lambda one: one[0].upper(), line)}
html5lib, markdown_it, polib, srt, webvtt = map(import_module, ("html5lib", "markdown_it", "polib", "srt", "webvtt"))


def read_html(text: str) -> Any:
    return [(str(node.tag), len(node), node.attrib, node.text, node.tail) for node in html5lib.parse(text).iter()]


def read_po(text: str) -> Any:
    """A copy of a source counts as no translation, as it does for gettext."""
    rows = []
    for one in polib.pofile(text):
        sources = ["", one.msgid.lower(), one.msgid_plural.lower()]
        targets = [target for target in (one.msgstr, *one.msgstr_plural.values()) if target.lower() not in sources]
        rows.append((one.msgctxt, sources, targets, one.comment, one.tcomment, one.occurrences))
    return rows


def read_xliff(text: str) -> Any:
    """Likewise, a missing target counts as its source."""
    root, texts = ElementTree.fromstring(text), []
    for parent in root.iterfind(".//{*}source/.."):
        sides = ("".join(node.itertext()) for name in ("target", "source") for node in parent.findall(f"{{*}}{name}"))
        texts.append(next(filter(str.strip, sides), ""))
        for target in parent.findall("{*}target"):
            parent.remove(target)
    return texts, [(node.tag, node.get("id"), (node.text or "").strip()) for node in root.iter()]


READERS: dict[str, Callable[[str], Any]] = {
    "html": read_html,
    "markdown": lambda text: read_html(markdown_it.MarkdownIt().enable(["table", "strikethrough"]).render(text)),
    "srt": lambda text: [(cue.index, str(cue.start), str(cue.end), cue.content) for cue in srt.parse(text)],
    "vtt": lambda text: [(c.identifier, c.start, c.end, unescape(c.raw_text)) for c in webvtt.from_string(text)],
    "po": read_po,
    "xliff": read_xliff,
    "json": json.loads,
}


def outline(text: str, format: str) -> str:
    content = json.dumps(READERS[format](text.removeprefix("\ufeff")), ensure_ascii=False)
    return re.sub(r' (?=["<])|(?<=") ', "", re.sub(r"(?: |\\[nrt])+", " ", content.lower()))


def find_documents(paths: Iterable[Path]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in (file for one in paths for file in (sorted(one.rglob("*")) if one.is_dir() else [one])):
        if path.is_file() and (format := format_of(path.name)):
            found[format].append(path)
    return found


def read(path: Path) -> str:
    return read_text(str(path), "utf-8", MAX_DOCUMENT_BYTES)


def outcomes(path: Path, format: str) -> Iterator[str]:
    """Yield the columns in which a file counts, and print why it is missing from another."""
    try:
        source = Source(str(path), text := read(path), format, None)
    except nmt.UserError as error:
        print(f"refused: {error}")
        yield "refused"
        return
    if not any(line.text for line in source.lines):
        return
    try:
        expected = outline(text, format)
    except Exception as error:  # each library has errors of its own
        print(f"the reference parser cannot read {path}: {error!r:.100}")
        return
    yield "with text to translate"
    for name, change in STAND_INS.items():
        translator = SimpleNamespace(translate=lambda lines, change=change: map(change, lines))
        if outline(nmt.translate_document(translator, text, format), format) == expected:
            yield f"kept, {name}"
        else:
            print(f"changed, {name}: {path}")


def count_kept(documents: dict[str, list[Path]]) -> None:
    columns, rows = ["refused", "with text to translate", *(f"kept, {name}" for name in STAND_INS)], []
    for format in filter(documents.get, DOCUMENT_FORMATS):
        counts = Counter(outcome for path in documents[format] for outcome in outcomes(path, format))
        rows.append([format, len(documents[format]), *(counts[name] for name in columns)])
    print_table(["format", "files", *columns], rows)


def emptied(text: str, entries: int) -> str:
    catalog = polib.pofile(text.removeprefix("\ufeff"))
    catalog[:] = [entry for entry in catalog if not entry.obsolete][:entries]
    for entry in catalog:
        entry.msgstr, entry.msgstr_plural = "", dict.fromkeys(entry.msgstr_plural, "")
    return str(catalog)


def check_catalogs(paths: list[Path], translate: Callable[[str], str], entries: int, work: Path) -> None:
    def errors(text: str) -> str:
        command = ["msgfmt", "--check", "--use-fuzzy", "--output-file", str(work / "out.mo"), "-"]
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
        return result.stderr if result.returncode else ""

    if not shutil.which("msgfmt"):
        raise nmt.UserError("checking PO files needs msgfmt; install gettext")
    passed = 0
    for path in paths:
        try:
            failure = errors(translate(emptied(read(path), entries)))
        except (nmt.UserError, OSError) as error:  # polib's is an OSError
            failure = str(error)
        passed += not failure
        print(f"{path} fails: {failure.strip()}\n" if failure else "", end="")
    print(f"msgfmt --check passes on {passed} of {len(paths)} PO files")


def compare_speed(pages: list[str], translator: nmt.Translator, target_lang: str | None, repeats: int) -> None:
    def search(lines: Iterable[str]) -> Iterator[nmt.Hypothesis]:
        return (best for (best,) in translator.search(lines, target_lang=target_lang))

    def sources() -> Iterator[Source]:
        return (Source("a page", page, "html", target_lang) for page in pages)

    def as_html() -> int:
        list(DocumentStream(search).translate(sources()))
        return len(plain)

    tagged = dict.fromkeys(line.text for source in sources() for line in source.lines if line.text)
    plain = [" ".join(re.sub(r"</?\d+/?>|\u200b", "", line).split()) for line in tagged]
    print(f"{processor()}; {len(pages):,} pages, {len(plain):,} distinct text units", flush=True)
    list(search(plain[:8]))  # warms up
    systems = {
        "plain lines": per_second(lambda: 60 * len(list(search(plain)))),
        "HTML": per_second(lambda: 60 * as_html()),
    }
    rates = median_rates(systems, repeats)
    print_rates(rates, rates["plain lines"], "text units/minute")


def run(args: Namespace, work: Path) -> None:
    documents = find_documents(args.files or [])
    pages = list(map(read, find_documents(args.speed or [])["html"]))
    if not (documents or pages) or (args.speed and not (pages and args.model)):
        raise nmt.UserError("give --files with documents, or --speed with HTML pages and --model")
    if documents:
        count_kept(documents)
    if not args.model:
        return
    with nmt.Translator.load(args.model, precision=args.precision) as translator:

        def fill(text: str) -> str:
            return nmt.translate_document(translator, text, "po", target_lang=args.target_lang)

        if documents["po"]:
            check_catalogs(documents["po"], fill, args.entries, work)
        if pages:
            compare_speed(pages, translator, args.target_lang, args.repeats)
