"""Where nmt-translate writes, and what it leaves alone."""

import errno
import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import UNSEEN, snapshot, without_checksums, write_lines

from nmt.errors import UserError
from nmt.io.files import atomic_path, remove_partial_files, write_bytes

LINES = [source for source, _ in UNSEEN[:50]]
WRITER = """
import sys
from pathlib import Path
from nmt.io.files import atomic_path
with atomic_path(Path(sys.argv[1])) as partial:
    partial.write_text("theirs")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def translate(run, trained):
    write_lines(Path("in"), LINES[:2])
    return lambda *options, model=trained, **how: run(
        "translate", f"model={model}", "input=in", "devices=cpu", "precision=fp32", *options, **how
    )


@pytest.fixture
def expected(translator):
    return "".join(line + "\n" for line in translator.translate(LINES[:2]))


def partial_folders():
    return list(Path().glob(".nmt-partial-*"))


@pytest.mark.slow
@pytest.mark.parametrize("key", ["output", "stats"])
def test_no_file_of_a_run_is_overwritten(translate, trained_copy, key):
    before = snapshot(trained_copy)
    assert len(before) > 8
    for path in before:
        assert "belongs to the model" in translate(f"{key}={path}", model=trained_copy, fails=True), path
    assert snapshot(trained_copy) == before


@pytest.mark.slow
def test_a_model_is_known_through_links_and_whether_or_not_it_is_used(translate, trained, trained_copy):
    weights, before = trained_copy / "model.safetensors", snapshot(trained_copy)
    Path("soft").symlink_to(weights)
    Path("folder").symlink_to(trained_copy / "checkpoints")
    Path("hard").hardlink_to(weights)
    for name in ("soft", weights, "folder/../config.json", "folder/step-9.safetensors"):
        assert "belongs to the model" in translate(f"output={name}", fails=True)
    assert "same file as the model's" in translate("output=hard", model=f"[{trained},model]", fails=True)
    assert snapshot(trained_copy) == before


def test_the_files_that_a_model_links_to_are_kept(translate, trained_copy):
    shutil.move(trained_copy / "tokenizer.model", "blob")  # as in the hub's cache
    (trained_copy / "tokenizer.model").symlink_to("../blob")
    for name in ("blob", "model/tokenizer.model"):
        assert "choose another output" in translate(f"output={name}", model="model", fails=True)


@pytest.mark.slow
def test_other_files_may_be_written_in_a_models_folder_again_and_again(translate, trained_copy, expected):
    for _ in range(2):
        translate("output=model/test.hyp", "stats=model/stats.json", model="model")
        translate("output=config.json")
    assert Path("model/test.hyp").read_text() == Path("config.json").read_text() == expected


def test_a_glossary_is_not_overwritten(translate):
    Path("link").symlink_to(write_lines(Path("terms"), ["dog\tHund"]))
    assert "same file as glossary" in translate("glossary=terms", "stats=link", fails=True)
    assert "stats is the same file as output" in translate("output=new", "stats=./new", fails=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "link", "log"])
def test_any_name_of_standard_output_writes_between_other_writes(translate, expected, name, mode):
    Path("link").symlink_to("/dev/stdout")
    captured = os.dup(1)
    with Path("log").open(mode, buffering=1) as log:
        log.write("before\n")
        os.dup2(log.fileno(), 1)
        try:
            translate(f"output={name}")
        finally:
            os.dup2(captured, 1)
            os.close(captured)
        log.write("after\n")
    assert Path("log").read_text() == f"before\n{expected}after\n"


def test_stats_may_follow_the_output_on_standard_output(translate, expected):
    assert json.loads(translate("stats=/dev/stdout").removeprefix(expected))["sentences"] == 2


def test_the_given_name_decides_on_compression(translate, expected):
    Path("out.gz").symlink_to("plain")
    Path("out").symlink_to("packed.gz")
    translate("output=out.gz")
    translate("output=out")
    assert gzip.decompress(Path("plain").read_bytes()).decode() == Path("packed.gz").read_text() == expected
    assert Path("out.gz").is_symlink()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("options", [["output=/dev/full"], ["output=out", "stats=/dev/full"]])
def test_a_full_device_is_named(translate, options):
    assert "cannot write /dev/full: No space left" in translate(*options, fails=True)


def test_a_full_disk_names_the_file_and_keeps_the_earlier_one(translate, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("out").write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    assert "cannot write out: No space left" in translate("output=out", fails=True)
    with pytest.raises(UserError, match="cannot write out: No space left"):
        write_bytes(Path("out"), b"later")
    assert Path("out").read_text() == "earlier" and not partial_folders()


def test_the_next_run_removes_what_a_killed_one_left_and_spares_a_live_one(translate):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", WRITER, "other"], **pipes) as killed,
        subprocess.Popen([sys.executable, "-c", WRITER, "out"], **pipes) as live,
    ):
        assert killed.stdout.readline() and live.stdout.readline()
        killed.kill()
        killed.wait()
        assert len(partial_folders()) == 2
        translate("output=out")
        assert [(folder / "out").read_text() for folder in partial_folders()] == ["theirs"]
    assert live.returncode == 0 and Path("out").read_text() == "theirs" and not partial_folders()


def test_what_another_machine_or_an_older_release_left_goes_only_by_its_name(tmp_path):
    for name in ("a/out", "b/out", "b/.nmt-partial-elsewhere.lock", "c/other", "c/.nmt-partial-elsewhere.lock"):
        (path := tmp_path / f".nmt-partial-{name}").parent.mkdir(exist_ok=True)
        path.touch()
    with atomic_path(tmp_path / "out") as ours:
        remove_partial_files(tmp_path, "out")
        assert set(tmp_path.iterdir()) == {ours.parent, tmp_path / ".nmt-partial-c"}


@pytest.mark.parametrize(
    ("bad", "message"),
    [(b"caf\xe9\n", "line 51 is not utf-8"), (b"<2fr> A dog.\n", "line 51: ")],
)
def test_the_lines_before_a_bad_one_in_a_pipe_are_written(run, trained_copy, capfd, bad, message):
    without_checksums(path := trained_copy / "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tags": ["<2de> ", "<2it> "]}))
    pipe, end = os.pipe()
    os.write(end, "".join(f"<2de> {line}\n" for line in LINES).encode() + bad + b"<2de> A cat.\n")
    os.close(end)
    with pytest.raises(SystemExit, match=r"^2$"):
        run("translate", "model=model", f"input=/dev/fd/{pipe}", "devices=cpu", "beam=1")
    os.close(pipe)
    out, error = capfd.readouterr()
    assert len(out.splitlines()) == 50 and message in error
