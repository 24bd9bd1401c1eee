"""Signals, pipes and terminals, in real processes."""

import os
import pty
import signal
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from helpers import UNSEEN, command, events, small_run_keys, write_lines
from processes import ask, started, wait_for_event

SOURCE = UNSEEN[0][0]
pytestmark = pytest.mark.slow


def test_a_killed_and_terminated_run_logs_what_an_unbroken_one_does(short_corpus, tmp_path, run, caplog):
    budget = ["train.max_epochs=16", "train.log_every=2", "train.save_every=5", "train.valid_every=20"]
    run("train", *small_run_keys(short_corpus, "whole"), *budget)
    options = [*small_run_keys(short_corpus, out := tmp_path / "broken"), *budget]
    with started("nmt-train", *options) as process:
        wait_for_event(process, out, 8)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    with started("nmt-train", *options) as process:
        wait_for_event(process, out, 30)
        process.terminate()
        printed, log = process.communicate()
    assert (process.returncode, printed) == (143, "") and "Stopped and saved" in log and "Traceback" not in log
    assert "tokens/s" in log and "\x1b" not in log and "|" not in log
    run("train", *options)
    assert "Resuming from step" in caplog.text and events(out) == events(tmp_path / "whole")
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_a_run_outlives_the_reader_of_its_log_and_saves_on_a_hang_up(short_corpus, tmp_path):
    with started("nmt-train", *small_run_keys(short_corpus, tmp_path), "train.log_every=1") as process:
        process.stderr.close()
        wait_for_event(process, tmp_path, 5)
        process.send_signal(signal.SIGHUP)
        process.wait(60)
    assert (tmp_path / f"checkpoints/step-{events(tmp_path)[-1]['step']}.safetensors").exists()


def test_a_redirected_input_is_not_overwritten(trained, tmp_path):
    path = write_lines(tmp_path / "text", [SOURCE])
    with (tmp_path / "text").open() as text:
        assert "same file as input" in command("nmt-translate", f"model={trained}", f"output={path}", stdin=text).stderr
    assert (tmp_path / "text").read_text() == SOURCE + "\n"


def test_a_terminal_gets_a_progress_bar(short_corpus, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    shown = b""
    with started("nmt-train", *small_run_keys(short_corpus, tmp_path), "train.max_steps=5", stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
        assert (process.wait(60), process.stdout.read()) == (0, "")
    os.close(screen)
    last_bar = next(line for line in shown.decode().split("\r") if "100%|" in line)
    assert all(word in last_bar for word in ("loss", "tokens/s", "padding", "left"))


@pytest.mark.parametrize("ending", ["interrupt", "closed reader"])
def test_an_open_pipe_is_answered_at_once_and_ends_quietly(trained, translator, ending):
    with started("nmt-translate", f"model={trained}", "precision=fp32", "devices=cpu") as process:
        assert ask(process, SOURCE) == translator.translate([SOURCE])[0]
        assert ask(process, "") == ""
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            print(SOURCE, file=process.stdin, flush=True)
        assert process.wait(60) == (130 if ending == "interrupt" else 0)
        assert process.stderr.read() == ""


def test_translations_pipe_into_the_scorer_in_any_locale(trained, translator, tmp_path):
    sources = [source for source, _ in UNSEEN]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    options = [f"model={trained}", "precision=fp32", "devices=cpu"]
    translated = command("nmt-translate", *options, input="\n".join(sources), env=ascii_only)
    reference = write_lines(tmp_path / "ref", translator.translate(sources))
    assert "= 100.00" in command("nmt-score", f"ref={reference}", input=translated.stdout, env=ascii_only).stdout


@pytest.mark.parametrize("name", ["train", "translate", "score"])
def test_help_imports_nothing_slow(name):
    slow = {"torch", "hydra", "sacrebleu"}
    code = f"import sys, nmt.cli.{name} as cli; cli.main(); assert not {slow} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True).returncode == 0
