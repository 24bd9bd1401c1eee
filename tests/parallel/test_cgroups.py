"""A container's CPU and memory limits, read from cgroup files laid out as the kernel documents them."""

import os

import psutil
import pytest
import torch

import nmt
from nmt import cgroups as quotas
from nmt.parallel.memory import available_memory
from nmt.parallel.threads import get_intra_op_threads

MB = 2**20
V1 = "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(quotas, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(quotas, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def write(membership, files):
        for name, content in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))

    return write


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/job/step\n", {"job/cpu.max": "250000 100000\n", "job/step/cpu.max": "800000 100000\n"}, 3),
        ("0::/job\n", {"other/cpu.max": "100000 100000\n"}, 64),
        (V1, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 4),
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": "200000\n", "cpu/docker/abc/cpu.cfs_period_us": "100000\n"}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_the_lowest_cpu_quota_counts(membership, files, cores, cgroups):
    cgroups(membership, files)
    assert quotas.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "group", "limit", "use", "mark"),
    [
        ("0::/\n", "", "memory.max", "memory.current", ""),
        ("0::/job/step\n", "job/", "memory.high", "memory.current", ""),
        (V1, "memory/", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        (V1, "memory/docker/abc/", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_other_processes_memory_counts_and_cached_files_do_not(membership, group, limit, use, mark, cgroups):
    stat = f"{mark}active_file {10 * MB}\n{mark}inactive_file {20 * MB}\n{mark}shmem {MB}\n"
    cgroups(membership, {group + limit: 100 * MB, group + use: 90 * MB, group + "memory.stat": stat})
    assert available_memory() == 40 * MB
    cgroups(membership, {group + limit: 2**63 - 4096 if mark else "max\n"})
    assert available_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.2)


def test_without_cgroups_the_machine_is_the_limit(cgroups):
    assert quotas.usable_cores() == 64 and not list(quotas.memory_left())


@pytest.mark.parametrize(("variable", "expected"), [("", 2), ("6", 6)])
def test_torch_keeps_to_the_quota_unless_told_otherwise(variable, expected, cgroups, trained, monkeypatch, request):
    cgroups("0::/\n", {"cpu.max": "200000 100000\n"})
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(6)  # as on a machine with six cores
    with nmt.Translator.load(trained, devices="cpu"):
        assert get_intra_op_threads() == expected
