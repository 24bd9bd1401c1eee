"""End-to-end tests on a GPU, with generated data. `make gpu-check` runs them.

Without a GPU, the first case of each test runs on the CPU as a slow test, so that the tests' own code keeps working.
The other cases, and tests that use the `cuda` fixture, are skipped.
"""

import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from gpu_cases import MODELS, SMOOTH_ADAM, STEPS
from helpers import PAIRS, write_lines

import nmt
from nmt.data.tokenizers.training import train_tokenizers
from nmt.ops.cpu import native


def pytest_configure(config):
    device = torch.device(config.getoption("device"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise pytest.UsageError(f"torch sees no {device}; to try the tests without a GPU, pass --device cpu")


@pytest.hookimpl(tryfirst=True)  # before -m looks at the markers
def pytest_collection_modifyitems(config, items):
    on_cpu, seen = config.getoption("device") == "cpu", set()
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker("slow")
            if on_cpu and (item.function in seen or "cuda" in item.fixturenames):
                item.add_marker(pytest.mark.skip("needs a GPU"))
            seen.add(item.function)


@pytest.fixture(scope="session")
def device(request):
    device = torch.device(request.config.getoption("device"))
    return torch.device("cuda:0") if device == torch.device("cuda") else device


@pytest.fixture(scope="session")
def cuda(device):
    """The device, for a test that makes no sense on a CPU."""
    return device


@pytest.fixture(params=["one device", "two GPUs"])
def two_devices(request, device):
    """Two ranks on one GPU talk over Gloo, and on two GPUs over NCCL."""
    if request.param == "one device":
        return [str(device)] * 2
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return ["cuda:0", "cuda:1"]


@pytest.fixture
def warnings(caplog):
    """Returns nmt's warnings so far. It logs one whenever it falls back from kernels, graphs or compilation."""
    native.kernels()  # so that its one warning, about the CPU's kernels, is not among them
    return lambda: [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture(autouse=True)
def released_memory():
    """Other xdist workers may share the GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def tiny_run(device, tmp_path_factory):
    """Returns the config of a short run on the device, with the given changes and a new `out` folder."""
    folder = tmp_path_factory.mktemp("data")
    train, valid = (
        nmt.CorpusConfig(path=write_lines(folder / name, map("\t".join, pairs)))
        for name, pairs in (("train", PAIRS[:1000]), ("valid", PAIRS[1000:1004]))
    )
    train_tokenizers(PAIRS[:1000], 400, joint=True).save(folder)

    def config(**changes):
        tokenizer = str(folder / "tokenizer.model")
        defaults = nmt.TrainConfig(
            out=str(tmp_path_factory.mktemp("run")),
            data=nmt.DataConfig(train=replace(train), valid=valid, tokenizer=tokenizer, batch_tokens=256),
            model=MODELS["transformer"],
            train=nmt.LoopConfig(max_steps=STEPS, log_every=5),
            devices=str(device),
            precision="fp32",
        )
        return replace(defaults, **changes)

    return config


@pytest.fixture(scope="session")
def tiny_model(tiny_run):
    """A model folder, trained by one process."""
    return nmt.fit(tiny_run(optim=SMOOTH_ADAM))
