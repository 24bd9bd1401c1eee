"""Callbacks, a metric and an optimizer of a script's own, on two ranks that nmt or torchrun starts."""

import json
import re
import threading
from types import SimpleNamespace

import pytest
from helpers import events
from processes import run_python
from torch.testing import assert_close
from user_hooks import last_weights, quick_run

import nmt

COMMON = """
import functools, json, os, pathlib, sys, traceback, types, nmt
from helpers import SMALL_MODEL
from user_hooks import *

def fit(name, *callbacks, optim="adam", model=None, **loop):
    config = quick_run(*map(pathlib.Path, sys.argv[1:]), name, log_every=1, **loop)
    config.devices, config.optim, config.model = DEVICES, optim, model or config.model
    nmt.fit(config, callbacks)

def failure(*arguments):
    try:
        fit(*arguments)
    except Exception:
        return traceback.format_exc()
"""
CHILDREN = """
DEVICES, steps, sizes = 2, [], []

class Mine(Recorder):
    calls_of_all = 0

    def on_step_end(self, state):
        super().on_step_end(state)
        Mine.calls_of_all += 1
        state.log(rank=state.rank, **{f"only{state.rank}": 1})

mine = Mine()
hooks = types.SimpleNamespace(on_step_end=lambda state: steps.append(state.step))
fit("run", mine, hooks, StopAt(3, rank=1), optim=lambda params: Odd(params),
    valid_metric=lambda hypotheses, references: sizes.append(len(hypotheses)) or 0.5)
print(json.dumps([list(mine.losses.values()), mine.calls[-2:], Mine.calls_of_all, steps, sizes]))
print(json.dumps(failure("failed", types.SimpleNamespace(on_step_end=lambda state: 1 / (state.rank - 1)))))
"""
TORCHRUN = """
DEVICES, rank, found = "cpu", int(os.environ["RANK"]), {}
for kind, options in {
    "zero": {"optim": "muon", "model": nmt.CustomConfig(FrozenDecoder, **SMALL_MODEL), "valid_metric": source_words},
    "noisy": {"optim": functools.partial(Odd, noise=0.1)},
}.items():
    fit(f"{kind} whole", swap := Swap(), **options)
    fit(f"{kind} resumed", Swap(), Recorder(), StopAt(4, rank=1), **options)
    fit(f"{kind} resumed", Swap(), recorder := Recorder(), **options)
    found[kind] = [swap.sums, recorder.losses]
fit("one-sided", *[Recorder(), StopAt(2)] * (rank == 0))
found["failed"] = failure("failed", FailAt(2, rank=1))
fit("failed", Noise(), swap := Swap(), recorder := Recorder())
found["noise"] = [swap.sums, recorder.calls[0]]
freeze = lambda state: state.model.encoder.requires_grad_(not state.is_main)
found["unlike"] = failure("unlike", types.SimpleNamespace(on_step_end=freeze))
pathlib.Path(f"rank{rank}.json").write_text(json.dumps(found))
"""
pytestmark = pytest.mark.slow


def test_a_script_reads_what_its_callbacks_did_in_child_processes(short_corpus, trained, tmp_path):
    (tmp_path / "mine.py").write_text(COMMON + CHILDREN)
    result = run_python("mine.py", short_corpus, trained, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0 and "pickled" not in result.stderr, result.stderr
    (losses, *others), failure = map(json.loads, result.stdout.splitlines())
    assert losses == [event["loss"] for event in events(tmp_path / "run", "log")]
    assert others == [[["validation", 3], ["end", 3]], 3, [1, 2, 3], [8]]
    logged = [[one[key] for key in ("step", "rank", "only0", "only1")] for one in events(tmp_path / "run", "callback")]
    assert logged == [[step, 0, 1, 1] for step in (1, 2, 3)] and result.stderr.count("Callbacks at step") == 3
    assert re.search(r'mine.py", line \d+, in <lambda>\n.*state.rank - 1.*\nZeroDivisionError', failure, re.S)


def test_torchruns_ranks_stay_alike_and_resume_exactly(short_corpus, trained, tmp_path):
    (tmp_path / "mine.py").write_text(COMMON + TORCHRUN)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    arguments = [*launch, "--local-addr=127.0.0.1", "mine.py", short_corpus, trained]
    result = run_python(*arguments, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    for kind in ("zero", "noisy"):
        assert_close(*(last_weights(tmp_path / f"{kind} {name}") for name in ("whole", "resumed")), rtol=0, atol=0)
        sums, losses = first[kind]
        assert first[kind] == second[kind] and sums[1][0] == sums[5][0] and sums[1][1] != sums[5][1]
        assert list(losses.values()) == [event["loss"] for event in events(tmp_path / f"{kind} whole", "log")]
    assert events(tmp_path / "zero whole", "valid")[0]["source_words"] == len(
        (short_corpus / "valid.en").read_text().split()
    )
    assert [event["step"] for event in events(tmp_path / "one-sided", "callback")] == [1, 2]
    assert first["noise"] == second["noise"] and first["noise"][1] == ["begin", 2]
    for found in (first, second):
        assert "in on_step_end" in found["failed"] and "not only if state.is_main" in found["unlike"]


def test_a_callback_that_cannot_be_sent_is_refused_before_the_data_is_read(short_corpus, trained, tmp_path):
    config = quick_run(short_corpus, trained, tmp_path / "out")
    config.devices = ["cpu", "cpu"]
    with pytest.raises(nmt.UserError, match=r"cannot be pickled .*lock.* in on_train_begin"):
        nmt.fit(config, [SimpleNamespace(on_step_end=print, lock=threading.Lock())])
    assert not (tmp_path / "out").exists()
