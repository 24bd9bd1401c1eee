"""Other surroundings than a Linux terminal: Windows, and closed standard streams."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import UNSEEN, events, executable, small_run_keys, write_lines
from processes import run_python, script_environment

SOURCES = [source for source, _ in UNSEEN[:5]]


def with_closed(redirections, *command, **options):
    shell = ["sh", "-c", f'exec "$@" {redirections}', "sh", *map(str, command)]
    return subprocess.run(
        shell, capture_output=True, encoding="utf-8", timeout=120, env=script_environment(), **options
    )


@pytest.mark.slow
def test_without_what_windows_lacks_one_device_trains_translates_and_scores(
    short_corpus, trained, translator, tmp_path
):
    write_lines(tmp_path / "in", SOURCES)
    write_lines(tmp_path / "ref", expected := translator.translate(SOURCES))
    train = ["train", *small_run_keys(short_corpus, "run"), "data.train.transforms=[noise]", "train.save_every=1"]
    translate = ["translate", f"model={trained}", "input=in", "precision=fp32"]
    commands = [
        [*train, "train.max_steps=2"],
        [*train, "train.max_steps=4"],
        ["translate", "model=run", "input=in", "output=tiny", "max_output_length=3"],
        translate,
        [*translate, "output=out.gz"],
        ["score", "hyp=out.gz", "ref=ref"],
        [*translate, "devices=2"],
    ]
    script = Path(__file__).parents[1] / "support" / "windows.py"
    result = run_python("-X", "warn_default_encoding", script, *map(json.dumps, commands), cwd=tmp_path)
    assert result.stderr.splitlines()[-1].startswith("nmt-translate: error: devices=2 is not supported"), result.stderr
    assert result.stderr.count("plain PyTorch") == 1 and "Resuming from step 2" in result.stderr
    *translations, score = result.stdout.splitlines()
    assert translations == expected and "= 100.00" in score


@pytest.mark.slow
def test_with_standard_error_closed_every_command_gives_its_output(short_corpus, trained, translator, tmp_path):
    keys = (f"model={trained}", "precision=fp32", "devices=cpu")
    translated = with_closed("2>&-", executable("nmt-translate"), *keys, input="\n".join(SOURCES))
    assert translated.stdout.splitlines() == translator.translate(SOURCES)
    reference = write_lines(tmp_path / "ref", translator.translate(SOURCES))
    score = (executable("nmt-score"), f"ref={reference}")
    assert "= 100.00" in with_closed("2>&-", *score, input=translated.stdout).stdout
    failed = with_closed("2>&-", *score, "hyp=absent")
    assert (failed.returncode, failed.stdout) == (2, "")
    keys = (*small_run_keys(short_corpus, tmp_path / "run"), "train.max_steps=2")
    assert with_closed("<&- >&- 2>&-", executable("nmt-train"), *keys).returncode == 0
    assert events(tmp_path / "run")[-1]["step"] == 2


@pytest.mark.parametrize("redirection", ["<&-", ">&-"])
def test_a_closed_input_or_output_is_an_error_of_one_line(redirection, tmp_path):
    text = write_lines(tmp_path / "text", SOURCES)
    result = with_closed(redirection, executable("nmt-score"), f"ref={text}", input="\n".join(SOURCES))
    assert result.returncode == 2 and result.stderr.count("\n") == 1, result.stderr


@pytest.mark.parametrize("redirections", ["2>&-", "<&- >&- 2>&-"])
def test_no_file_takes_the_place_of_standard_error(redirections, tmp_path):
    script = """
import os, subprocess
from nmt.log import log, progress_bar
files = [open(name, "w") for name in "abc"]
log.warning("a note"), progress_bar(True), os.write(2, b"a library's message")
subprocess.run(["sh", "-c", "echo a child >&2"], check=True)
"""
    assert with_closed(redirections, sys.executable, "-c", script, cwd=tmp_path).returncode == 0
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b""] * 3
