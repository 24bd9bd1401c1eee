"""The manual works as written: its code blocks run, its links resolve, and the options and names it mentions exist."""

import re
from importlib.util import find_spec

import pytest
from manual_pages import PAGES, ROOT, Block, anchors, blocks, inline_code, opens_with_example, relative_links
from manual_reader import reader_in

import nmt
from tools.key_reference import commands

NOT_TASK_PAGES = {"README.md", "docs/architecture.md", "docs/formats.md", "docs/keys.md", "docs/performance.md"}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    with reader_in(tmp_path_factory.mktemp("manual")) as reader:
        yield reader


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_a_page_can_be_followed_from_top_to_bottom(reader, page, tmp_path):
    for block in blocks(page):
        reader.follow(block, tmp_path)


@pytest.mark.parametrize(
    ("language", "text", "message"),
    [
        ("sh", "nmt-score hyp=test.de reff=test.de | cat\ntrue", "did you mean ref"),
        ("console", "$ nmt-score hyp=absent.de ref=test.de\nBLEU = 100", "cannot read absent.de"),
        ("python", "import nmt\nnmt.Translater", "no attribute 'Translater'"),
        ("sh", "torchrun --nnodes 2 \\\n  -m nmt.cli.embed dimm=2", "did you mean dim"),
        ("sh", "python tools/absent.py", "No such file"),
        ("bash", "true", "mark the block"),
    ],
    ids=["key", "file", "name", "skipped-key", "skipped-tool", "language"],
)
def test_a_wrong_block_fails(reader, tmp_path, language, text, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        reader.follow(Block("page:1", language, text), tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if page not in NOT_TASK_PAGES])
def test_a_task_page_opens_with_a_command_and_its_output(page):
    assert opens_with_example((ROOT / page).read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "opening",
    [
        "```sh\n$ date\nSat\n```",
        "```console\n$ date \\\n  --utc\n...\n$ date\n```",
        "```console\nSat\nSun\n```",
        "More text.\n\n```console\n$ date\nSat\n```",
    ],
    ids=["not-console", "no-output", "no-command", "too-late"],
)
def test_another_opening_fails(opening):
    assert not opens_with_example(f"# Title\n\nOne sentence.\n\n{opening}")


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in relative_links(page) if not resolves(link)] == []


def _in_prose(pattern):
    found = {(page, name) for page in PAGES for code in inline_code(page) for name in re.findall(pattern, code)}
    assert found
    return sorted(found)


def test_the_options_in_the_prose_exist():
    keys = [key for command in commands() for keys in command.options().values() for key in keys]
    known = {one.name for key in keys for one in key.members or [key]} | {
        "model._target_",
        "optim._target_",
        "data.train",
        "data.valid_sets",
    }
    sections = "|".join({name.partition(".")[0] for name in known if "." in name})
    # A file such as train.en looks like an option, but has neither a value after it nor an underscore.
    named = _in_prose(rf"(?<![\w./=\[,-])(?:{sections})\.(?:[\w.]+(?==)|[\w.]*_\w*)")
    assert [(page, key) for page, key in named if re.sub(r"(mix|valid_sets)\.\w+", r"\1.NAME", key) not in known] == []


def test_the_python_names_in_the_prose_exist():
    named = _in_prose(r"^nmt\.(\w+)")
    assert [(page, name) for page, name in named if not (hasattr(nmt, name) or find_spec(f"nmt.{name}"))] == []


def test_the_architecture_page_names_only_code_that_exists():
    source = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "nmt").rglob("*.py"))
    mentions = set(inline_code("docs/architecture.md"))
    paths = {code for code in mentions if "/" in code}
    names = {code.rpartition(".")[2] for code in mentions if re.fullmatch(r"[A-Z]\w+(\.\w+)?|[a-z]+_\w+", code)}
    assert len(paths) > 10 and len(names) > 10
    assert [path for path in paths if not ((ROOT / "nmt" / path).exists() or (ROOT / path).exists())] == []
    assert [name for name in names if not re.search(rf"(class|def) {name}\b|^{name}\b", source, re.M)] == ["NMT_DATA"]
