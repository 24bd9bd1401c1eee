"""Runs commands in a Python that lacks what Windows lacks. Each argument is one, as a JSON list."""

import json
import mmap
import os
import platform
import re
import signal
import sys
import warnings
from importlib import import_module
from pathlib import Path

# These choose their ways by the system as they load, and have others for Windows.
for library in ("filelock", "hydra", "matplotlib.figure", "psutil", "sacrebleu", "torch._dynamo", "tqdm", "xopen"):
    import_module(library)

MISSING = {
    os: r"fork\w*|register_at_fork|sched_\w+|get(e?[ug]id|pgid|loadavg)|setsid|killpg|nice|sysconf|statvfs|mkfifo"
    r"|f?chown|fdatasync|p(read|write)|posix_\w+|O_(DIRECTORY|PATH)",
    signal: r"SIG(HUP|KILL|PIPE|QUIT|ALRM|CHLD|STOP|USR\d)|SIG_(BLOCK|SETMASK)|pthread_\w+|alarm|setitimer",
    mmap: r"(MADV|MAP|PROT)_\w+",
}
for module, names in MISSING.items():
    for name in filter(re.compile(names).fullmatch, dir(module)):
        delattr(module, name)
sys.modules |= dict.fromkeys(("fcntl", "grp", "pty", "pwd", "resource", "termios"))
platform.libc_ver = lambda: ("", "")
warnings.filterwarnings("error", category=EncodingWarning, module=r"nmt\.")  # its default is not UTF-8

import_module("nmt.cgroups").MEMBERSHIP = import_module("nmt.ops.cpu.native").FOLDER = Path("absent")
import_module("nmt.train.loader")._THREADS_PER_WORKER["cpu"] = 1  # as with many cores
for name, *arguments in map(json.loads, sys.argv[1:]):
    sys.argv = [name, *arguments]
    import_module(f"nmt.cli.{name}").main()
