"""Starting the commands, and watching them and what they start."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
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


@contextmanager
def two_nodes(folder, *arguments):
    """Two torchrun launches in `folder`, with one rank each. They write to "stdout 0", "stderr 0" and so on."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    env = script_environment(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with ExitStack() as stack:
        nodes = []
        for rank in range(2):
            logs = {key: stack.enter_context((folder / f"{key} {rank}").open("w")) for key in ("stdout", "stderr")}
            launch = started("torchrun", *flags, f"--node-rank={rank}", *arguments, env=env, cwd=folder, **logs)
            nodes.append(stack.enter_context(launch))
            stack.callback(stop_node, nodes[-1])
        yield nodes


def stop_node(node):
    """Give torchrun time to end its rank, which would outlive a SIGKILL."""
    node.terminate()
    node.wait(60)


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
