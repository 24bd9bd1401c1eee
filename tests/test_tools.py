import gzip
import hashlib
import subprocess
import sys
from contextlib import nullcontext

import bench_tricks
import fetch_multi30k
import gpu_check
import numpy as np
import pytest
import torch
from demo_data import number
from helpers import CPU, MODELS, build, random_ids, token_pairs
from torch.testing import assert_close


@pytest.mark.parametrize(
    ("value", "english", "german"),
    [
        (17, "seventeen", "siebzehn"),
        (31, "thirty-one", "einunddreißig"),
        (100, "one hundred", "einhundert"),
        (764, "seven hundred and sixty-four", "siebenhundertvierundsechzig"),
    ],
)
def test_the_demo_spells_numbers_rightly(value, english, german):
    assert number(value) == (english, german)


def test_fetching_unpacks_the_published_file_and_refuses_another(tmp_path, monkeypatch):
    monkeypatch.setitem(fetch_multi30k.SHA256, "val.en", hashlib.sha256(b"text\n").hexdigest())
    for name in ("val.en", "val.de"):
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(b"text\n"))
    fetch_multi30k.fetch("val.en", tmp_path, tmp_path.as_uri())
    assert (tmp_path / "val.en").read_bytes() == b"text\n"
    with pytest.raises(SystemExit, match="checksum differs"):
        fetch_multi30k.fetch("val.de", tmp_path, tmp_path.as_uri())
    assert not (tmp_path / "val.de").exists()


def test_the_checksums_are_those_of_the_real_corpus(real_data):
    for name, checksum in fetch_multi30k.SHA256.items():
        assert hashlib.sha256((real_data / "multi30k" / name).read_bytes()).hexdigest() == checksum


@pytest.mark.parametrize("name", ["lstm", "gru-no-feeding"])
@pytest.mark.parametrize("trick", bench_tricks.SWITCHES)
def test_a_trick_that_is_switched_off_changes_the_work_and_not_the_result(name, trick):
    model, batch = build(MODELS[name]), token_pairs(random_ids([5, 2]), random_ids([3, 6])).batch(np.arange(2), CPU)
    results, work = [], []
    for switch in (nullcontext, bench_tricks.SWITCHES[trick]):
        with switch(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results.append(torch.autograd.grad(model(batch, 0.1).total, list(model.parameters())))
        work.append(len(profile.events()))
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert work[0] != work[1]


def test_the_gpu_check_runs_on_a_cpu(tmp_path):
    flags = ["--device=cpu", "--small", f"--report={tmp_path / 'report'}"]
    result = subprocess.run([sys.executable, gpu_check.__file__, *flags], capture_output=True, text=True, timeout=300)
    report = (tmp_path / "report").read_text()
    assert result.returncode == 0 and "9 of 9 checks passed" in report and "No GPU took part" in report, report


def test_the_gpu_check_reports_a_failure_and_goes_on(tmp_path):
    assert not gpu_check.run_checks({"bad": lambda: 1 / 0, "good": lambda: "fine"}, "", tmp_path / "report")
    report = (tmp_path / "report").read_text()
    assert all(text in report for text in ("1 of 2", "| bad | FAILED", "ZeroDivisionError", "| good | passed"))
