"""The GPU paths, tested without a GPU. Meta tensors take those paths and hold no values, so a host sync fails."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from engines import segments_for
from helpers import MODELS, build, events, poison_losses, random_ids, small_run, token_pairs, vocabulary
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import nmt
from nmt.decode.engine.engine import Engine
from nmt.decode.engine.queue import Request, WorkItem
from nmt.decode.replica import Replica
from nmt.ops.cpu import native
from nmt.parallel.devices import choose_devices, choose_dtype, use_device
from nmt.train.updater import Updater

META = torch.device("meta")
pytestmark = pytest.mark.slow


class Operations(TorchDispatchMode):
    """Records each operation with its shapes and constants, and rejects one that mixes devices."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor) and one.dim()]
        assert len({one.device for one in tensors}) <= 1, f"{operation} mixes devices"
        shapes = tree_map(lambda one: one.shape if isinstance(one, torch.Tensor) else one, (args, kwargs))
        self.seen.append((operation, shapes))
        return operation(*args, **kwargs or {})


class HostSyncs(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__")
        self.count += getattr(function, "__name__", "") in waits
        return function(*args, **kwargs or {})


@pytest.fixture
def batch(monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # autocast knows no meta device
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    return token_pairs(random_ids([3, 1]), random_ids([2, 3])).batch(np.arange(2), META)


@pytest.mark.parametrize("name", MODELS)
def test_a_training_pass_stays_on_its_device_and_never_syncs(batch, name):
    model = build(MODELS[name]).to(META).train()
    with Operations():
        model(batch, 0.1).total.backward()
    assert {weight.grad.device for weight in model.parameters() if weight.grad is not None} == {META}


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("name", ["transformer", "lstm", "gru-no-feeding", "universal-act-convolution", "example"])
def test_steps_are_the_same_operations_and_never_sync(batch, name, width):
    words, starts = replace(vocabulary(20), forced_bos=(4,), search_forces_bos=True, suppressed_sequences=((5, 6),)), []
    keys = {"beam": width, "batch_tokens": 99, "processors": (lambda *_: starts.append(len(operations.seen)),)}
    segments = segments_for(random_ids([3, 1]), keep_bias=1, no_repeat_ngram_size=9, **keys)
    engine = Engine(Replica(build(MODELS[name]).to(META), [words], words))
    with torch.no_grad(), Operations() as operations:
        pool = engine._pool_for(segments[0].pool_key, 2)
        pool._graphs = Mock(capture=lambda _: None)  # so the spans are fixed
        pool.admit([WorkItem(segment, Request(1), 0) for segment in segments])
        while len(starts) < 4:
            pool._advance()
    assert operations.seen[starts[1] : starts[2]] == operations.seen[starts[2] : starts[3]]


@pytest.fixture
def reading_late(monkeypatch):
    monkeypatch.setattr("nmt.train.trainer._SYNC_EVERY_STEP", set())


@pytest.mark.parametrize(("optim", "precision"), [("adam", "fp32"), ("adam", "fp16"), ("sgd", "bf16")])
def test_more_steps_take_no_more_syncs(short_corpus, tmp_path, reading_late, monkeypatch, optim, precision):
    monkeypatch.setattr(
        "nmt.train.validation._SetValidator._translate", lambda _, __, rows, ___: [Mock(text=row[0]) for row in rows]
    )
    counts = []
    for steps in (2, 6):
        with HostSyncs() as syncs, native.using(None):  # a CPU's kernels read their seeds
            config = small_run(short_corpus, tmp_path / str(steps), max_steps=steps, skip_padding=False)
            nmt.fit(replace(config, optim=optim, precision=precision))
        counts.append(syncs.count)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("optim", [nmt.AdamConfig, nmt.SGDConfig])
def test_skips_that_are_read_late_give_the_same_run(short_corpus, tmp_path, request, caplog, optim):
    def run(name):
        with pytest.MonkeyPatch.context() as patch:
            poison_losses(patch, lambda call: call in (1, 5, 6))
            config = small_run(short_corpus, tmp_path / name, max_steps=8, log_every=4)
            folder = nmt.fit(replace(config, optim=optim(schedule="constant", warmup_steps=0)))
        return events(folder), (folder / "model.safetensors").read_bytes()

    at_once = run("at once")
    request.getfixturevalue("reading_late")
    assert run("late") == at_once
    skipped = [message.split(":")[0][-1] for message in caplog.messages if "Skipped" in message]
    assert skipped == ["1", "4", "4"] * 2


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(9, 0), (8, 6), (7, 5)][device.index])
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())


@pytest.mark.parametrize(
    ("devices", "indices", "dtype"),
    [
        ("auto", [0, 1, 2], torch.float16),
        (2, [0, 1], torch.bfloat16),
        ("1", [0], torch.bfloat16),
        ("cuda", [0], torch.bfloat16),
        (["CUDA:2", "cuda:0", "cuda:0"], [2, 0, 0], torch.float16),
    ],
)
def test_gpus_are_chosen_with_a_type_that_all_support(three_gpus, devices, indices, dtype):
    chosen = choose_devices(devices)
    assert chosen == [torch.device("cuda", index) for index in indices] and choose_dtype("auto", chosen) == dtype


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (4, "needs 4 GPUs, and torch sees 3"),
        (["cuda:0", "cuda:3"], "there is no cuda:3"),
        (["cpu", "cuda:0"], "mixes the CPU with GPUs"),
        (["cpu"] * 5000, "at most"),
        *((odd, "is not supported") for odd in (0, -1, 1.5, True, None, [], [0, 1], [2], "gpu")),
    ],
)
def test_bad_devices_are_explained(three_gpus, devices, message):
    with pytest.raises(nmt.UserError, match=message):
        choose_devices(devices)


@pytest.mark.parametrize("users", ["medium", "highest"])
@pytest.mark.parametrize(("precision", "setting"), [("fp32", "ieee"), ("tf32", "tf32"), ("auto", "tf32")])
def test_tf32_is_on_unless_fp32_is_asked_for_and_is_put_back(three_gpus, users, precision, setting):
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.rnn.fp32_precision

    torch.set_float32_matmul_precision(users)
    try:
        before = settings()
        with use_device(torch.device("cuda:1"), precision):
            assert settings() == (setting, setting)
        assert settings() == before and torch.get_float32_matmul_precision() == users
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx( handle, opa, opb, m, n, k)`",
        "CUDA error: an illegal memory access was encountered\nCUDA kernel errors might be asynchronously reported",
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "Triton Error [CUDA]: unspecified launch failure",
    ],
)
def test_a_cuda_error_is_one_line_and_the_run_resumes(short_corpus, tmp_path, monkeypatch, message):
    config, update = small_run(short_corpus, tmp_path / "broken", max_steps=4, save_every=2), Updater.update

    def failing(*arguments):
        if not any(tmp_path.glob("broken/checkpoints/step-*")):
            return update(*arguments)
        try:
            raise RuntimeError(message)
        finally:
            raise RuntimeError("CUDA error: in cleaning up")

    with monkeypatch.context() as patch:
        patch.setattr(Updater, "update", failing)
        with pytest.raises(nmt.UserError, match="run the same command again to resume") as error:
            nmt.fit(config)
        assert message[:35] in str(error.value) and "\n" not in str(error.value) and "opa" not in str(error.value)
        patch.setenv("CUDA_LAUNCH_BLOCKING", "1")
        with pytest.raises(RuntimeError, match="CUDA error"):
            nmt.fit(config)
    assert events(nmt.fit(config)) == events(nmt.fit(replace(config, out=str(tmp_path / "whole"))))
