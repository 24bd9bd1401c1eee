"""A script that calls `translate_file` with small windows, alone or on each of torchrun's ranks.

Its argument is a JSON list of steps. Each has a name, options for each rank, and perhaps a fault.
"""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nmt.decode import translate_file as module
from nmt.decode import windows
from nmt.decode.config import TranslateConfig
from nmt.decode.files.journal import Journal
from nmt.errors import UserError
from nmt.parallel import store_group
from nmt.parallel.launch import torchrun_ranks

WINDOW_LINES = 12
RANK = int(os.environ.get("RANK", 0))


def after_saving(patch, saves, action):
    append, calls = Journal.append, count(1)

    def append_and_act(*arguments):
        append(*arguments)
        if next(calls) == saves:
            action()

    patch.setattr(Journal, "append", append_and_act)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def take_turns(patch, taken, fault):
    """Make rank 0 wait with its first window until rank 1 has done three, so that they share whatever the timing."""
    decode = module._FileTranslation._decode

    def decode_in_turn(self, *arguments):
        group = self._group
        for result in decode(self, *arguments):
            taken.append(result.first_line)
            if RANK == 0:
                group.wait_for(lambda: group.add("test", 0) >= 3)
            elif group.add("test") == 3 and fault:
                group.wait_for(lambda: group.add("saved", 0))
                fault()
            yield result

    def announce(self, result, output):
        write(self, result, output)
        if RANK == 0:
            self._group.add("saved")

    write = module._FileTranslation._write
    patch.setattr("nmt.decode.pipeline._may_read_ahead", lambda *_: False)  # or rank 0 could claim every window
    patch.setattr(module._FileTranslation, "_decode", decode_in_turn)
    patch.setattr(module._FileTranslation, "_write", announce)


def fail():
    raise UserError("the GPU is on fire")


def run_step(step):
    options, taken, error = step["options"][RANK], [], None
    with pytest.MonkeyPatch.context() as patch:
        if "killed after" in step:
            after_saving(patch, step["killed after"], kill)
        if "turns" in step:
            take_turns(patch, taken, {"kill": kill, "fail": fail}.get(step["turns"]))
        patch.setattr(store_group, "SILENCE_SECONDS", step.get("silence", store_group.SILENCE_SECONDS))
        try:
            module.translate_file(TranslateConfig(**options))
        except UserError as caught:
            error = str(caught)
    return {"error": error, "taken": taken, "has output": Path(step["name"]).exists(), "group": dist.is_initialized()}


def all_reduce():
    """Join the ranks as nmt-train does."""
    with torchrun_ranks("cpu") as ranks:
        dist.all_reduce(total := torch.tensor(ranks.rank + 1))
        return {"total": int(total)}


if __name__ == "__main__":
    windows.WINDOW_LINES, store_group._MAX_VALUE_BYTES = WINDOW_LINES, 500
    for step in json.loads(sys.argv[1]):
        seen = run_step(step) if "options" in step else all_reduce()
        Path(f"{step['name']}.{RANK}.json").write_text(json.dumps(seen))
    sys.exit(seen.get("error"))  # after a success, torchrun would wait for a dead node
