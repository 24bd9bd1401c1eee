"""Runs a page's code blocks as a reader would: in order, in one folder, and in a real shell."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import manual_server
import multilingual
import pytest
from manual_fixtures import FILES, MODELS, PRETRAINED
from manual_pages import ROOT, Block
from pretrained import checkpoint, edit_json
from xopen import xopen

# A command that matches one of these is not run. All others are.
CANNOT_RUN = {
    "installs": r"\bpip install |-m venv |^make ",
    "downloads, or measures for long": r"^(\w+=\S+ )*python (tools/|-m tools\.)",
    "needs a GPU": r"cuda:",
    "needs several machines": r"^torchrun |spark_master=",
    "serves until it is stopped": r"^tensorboard ",
    "needs spaCy's English model": r"^errant_parallel ",
}
DATA_LANGUAGES = ("text", "json", "jsonl", "tsv", "yaml")
_FORKED = (
    "python",
    "nmt-train",
    "nmt-translate",
    "nmt-score",
    "nmt-export",
    "nmt-clean",
    "nmt-shortlist",
    "nmt-embed",
    "errant_compare",
)
_WRITES = r'\bout(?:put)? ?= ?"?|> ?|cp -r \S+ '  # what comes before a name that is written, and not read
_CONTENTS = {name: content for names, content in FILES.items() for name in names.split()}


def commands_in(block):
    """One command per line. In a console block, lines without a prompt are output."""
    lines = block.text.replace("\\\n", "").splitlines()
    return [line[2:] for line in lines if line.startswith("$ ")] if block.language == "console" else lines


def can_run(command):
    return not any(re.search(pattern, command) for pattern in CANNOT_RUN.values())


def _check_in_place_of(command):
    """For a command that cannot run, one that checks that its tool exists or that its options are valid."""
    if tool := re.search(r"tools/\w+\.py", command):
        return f"ls {shlex.quote(str(ROOT / tool[0]))}"
    if ours := re.search(r"(?:\bnmt-|-m nmt\.cli\.)(\w+)(.*)", command):
        return f"nmt-{ours[1]} --cfg job {ours[2]}"
    return ""


@contextmanager
def reader_in(folder):
    """A Reader that keeps its server's socket and the fixtures in `folder`."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    environment |= {"HF_HUB_CACHE": str(folder / "hub")}
    command = [sys.executable, manual_server.__file__, "serve", folder / "socket"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as server:
        try:
            assert server.stdout.readline() == b"ready\n"
            yield Reader(folder, environment)
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # with any fork that hangs


class Reader:
    def __init__(self, home, environment):
        self._store, self._environment = home / "fixtures", environment
        self._store.mkdir()
        call = shlex.join([sys.executable, "-IS", manual_server.__file__, "call", str(home / "socket")])
        self._functions = "".join(f'{name}() {{ {call} {name} "$@"; }}\n' for name in _FORKED)

    def follow(self, block, folder):
        self._copy_fixtures(block.text, folder)
        if block.language in ("sh", "console"):
            script = "\n".join(one if can_run(one) else _check_in_place_of(one) for one in commands_in(block))
        elif block.language == "python":
            (folder / "block.py").write_text(block.text, encoding="utf-8")
            script = "python block.py"
        elif block.language in DATA_LANGUAGES:
            if named := re.match(r"# (\S+)\n", block.text):  # a file for the reader to write
                (folder / named[1]).parent.mkdir(parents=True, exist_ok=True)
                (folder / named[1]).write_text(block.text, encoding="utf-8")
            return
        else:
            pytest.fail(f"{block.place}: mark the block as sh, console, python, or one of {DATA_LANGUAGES}", False)
        shell = ["bash", "-euo", "pipefail", "-c", f"{self._functions}set -x\n{script}"]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "timeout": 200}
        result = subprocess.run(shell, cwd=folder, env=self._environment, encoding="utf-8", **options)
        if result.returncode:
            notes = "".join(line for line in result.stderr.splitlines(True) if manual_server.__file__ not in line)
            pytest.fail(f"{block.place} fails. Files that it needs belong in manual_fixtures.py.\n{notes}", False)

    def _copy_fixtures(self, text, folder):
        """Copy in the fixtures that the text names, unless the folder has them or the text writes them first."""
        for name in (*_CONTENTS, *MODELS, *PRETRAINED):
            first = re.search(rf"({_WRITES})?(?<![\w./-]){re.escape(name)}(?![\w.-])", text)
            if first and not first[1] and not (folder / name).exists():
                fixture = self._fixture(name)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                if folder != self._store:
                    (shutil.copytree if fixture.is_dir() else shutil.copy)(fixture, folder / name)

    def _fixture(self, name):
        if (path := self._store / name).exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in MODELS:
            self.follow(Block(f"The fixture {name}", "sh", MODELS[name]), self._store)
        elif name in PRETRAINED:
            family = PRETRAINED[name]
            shutil.copytree(
                multilingual.published(family) if family in multilingual.MAKERS else checkpoint(family), path
            )
            if family == "t5":
                edit_json(
                    path / "config.json", task_specific_params={"de": {"prefix": "translate English to German: "}}
                )
        else:
            with xopen(path, "wb", threads=0) as file:
                file.write(_CONTENTS[name])
        return path
