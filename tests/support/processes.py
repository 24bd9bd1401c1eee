"""Starting the commands, and watching them and what they start."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

import psutil
from helpers import command, executable


def script_environment(**variables):
    """One in which a script can import what the tests can."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables


def run_python(*arguments, cwd=None, **variables):
    return command(Path(sys.executable).name, *arguments, cwd=cwd, env=script_environment(**variables))


@contextmanager
def started(name, *arguments, **options):
    def default_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)  # a background job starts with them ignored

    options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE} | options
    with subprocess.Popen([executable(name), *arguments], text=True, preexec_fn=default_signals, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_event(process, out, step):
    deadline = time.monotonic() + 100
    while not ((out / "metrics.jsonl").exists() and f'"step": {step},' in (out / "metrics.jsonl").read_text()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


def ask(process, line):
    print(line, file=process.stdin, flush=True)
    assert select.select([process.stdout], [], [], 100)[0]
    return process.stdout.readline().rstrip("\n")


def family(process):
    """Its descendants, oldest first."""
    return sorted(psutil.Process(process.pid).children(recursive=True), key=lambda one: one.pid)


def assert_all_end(processes, seconds=10):
    def is_alive(one):
        try:
            return one.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
