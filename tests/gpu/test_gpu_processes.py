"""Several processes on a GPU, and the commands."""

import socket

import pytest
from gpu_cases import LINES, SMOOTH_ADAM, SMOOTH_MUON, STEPS
from helpers import model_weights
from processes import run_python
from torch.testing import assert_close

import nmt

# nmt-train, with a line of code that runs before each update.
TRAIN_SCRIPT = """
import itertools, torch
from nmt.cli import train
from nmt.train.updater import Updater

def hooked(self, *arguments, update=Updater.update, steps=itertools.count(1)):
    step, device = next(steps), self.device
    {before_update}
    return update(self, *arguments)

Updater.update = hooked
train.main()
"""


def train_command(config, before_update, folder):
    """The arguments of `python` for a config from `tiny_run`."""
    (script := folder / "script.py").write_text(TRAIN_SCRIPT.format(before_update=before_update))
    options = {"out": config.out, "devices": f"[{config.devices}]", "precision": "fp32", "train.max_steps": STEPS}
    options |= {"data.train.path": config.data.train.path, "data.valid.path": config.data.valid.path}
    options |= {"data.tokenizer": config.data.tokenizer, "data.batch_tokens": config.data.batch_tokens}
    options |= {"optim": "adam", "optim.eps": SMOOTH_ADAM.eps}
    options |= {f"model.{name}": value for name, value in config.model.options().items() if value is not None}
    return [str(script), *(f"{name}={value}" for name, value in options.items())]


@pytest.mark.parametrize(
    ("optim", "cuda_graphs"),
    [(SMOOTH_ADAM, None), (SMOOTH_ADAM, False), (SMOOTH_MUON, None)],
    ids=["adam", "adam-no-graphs", "sharded-muon"],
)
def test_two_ranks_give_the_weights_of_one(optim, cuda_graphs, two_devices, tiny_run):
    loop = nmt.LoopConfig(max_steps=STEPS, log_every=5, cuda_graphs=cuda_graphs)
    two, one = nmt.fit(tiny_run(devices=two_devices, optim=optim, train=loop)), nmt.fit(tiny_run(optim=optim))
    assert_close(model_weights(two), model_weights(one), rtol=0, atol=1e-4)


def test_a_rank_under_torchrun_never_syncs_and_gives_the_same_weights(device, tiny_run, tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    forbid_syncs = f"device.type == 'cuda' and torch.cuda.set_sync_debug_mode('error' if 3 <= step < {STEPS} else 0)"
    command = train_command(tiny_run(out=str(tmp_path / "run")), forbid_syncs, tmp_path)
    result = run_python("-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *command)
    assert result.returncode == 0 and f"over {'nccl' if device.type == 'cuda' else 'gloo'}" in result.stderr
    assert_close(model_weights(tmp_path / "run"), model_weights(tiny_model), rtol=0, atol=1e-4)


def test_a_cuda_error_ends_the_run_with_one_line(cuda, tiny_run, tmp_path):
    index_out_of_range = "step == 12 and torch.zeros(1, device=device)[torch.full((1,), 5, device=device)]"
    result = run_python(*train_command(tiny_run(), index_out_of_range, tmp_path))
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    assert "device-side assert" in result.stderr.splitlines()[-1]


def test_two_replicas_give_the_translations_of_one(two_devices, tiny_model):
    results = []
    for devices in (two_devices[:1], two_devices):
        with nmt.Translator.load(tiny_model, devices=devices, precision="fp32") as translator:
            results.append(translator.translate(LINES, batch_size=8, max_output_length=12))
    assert sum(map(str.__ne__, *results)) <= 2  # some lines have a tie
