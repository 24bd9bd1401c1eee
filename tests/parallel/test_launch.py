"""Ranks that a cluster's launcher has started: which GPU each takes, and how they find each other."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from nmt import UserError
from nmt.parallel import launch
from nmt.parallel.launch import IFNAME_ENV, check_reachable


@pytest.fixture
def rank(monkeypatch):
    """Return the device that one of 8 ranks takes. Its process groups are mocks."""

    def device(devices, gpus, local_rank, local_count=None, backend="nccl"):
        monkeypatch.setenv("WORLD_SIZE", "8")
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
        if local_count:
            monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_count))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_backend", lambda group: backend)
        alone = {"rank": 0, "world_size": 1, "device_group": None, "leave": lambda: None}
        monkeypatch.setattr(launch.Ranks, "join", lambda device: SimpleNamespace(device=device, **alone))
        with launch.torchrun_ranks(devices) as ranks:
            return str(ranks.device)

    return device


@pytest.mark.parametrize("local_count", [4, None])
@pytest.mark.parametrize("devices", ["auto", "cuda", 8])
def test_a_rank_takes_its_only_gpu_or_that_of_its_local_rank(devices, local_count, rank):
    assert [rank(devices, gpus, 3, local_count) for gpus in (1, 4)] == ["cuda:0", "cuda:3"]
    assert rank(["cuda:2", "cuda:0", "cuda:3", "cuda:1"], 4, 3, local_count) == "cuda:1"


def test_ranks_share_a_gpu_only_if_asked_to(rank):
    for gpus in (1, 2):
        with pytest.raises(UserError, match="lower --nproc-per-node"):
            rank("auto", gpus, 3, 4, backend="gloo")
    assert rank("cuda:0", 1, 3, 4, backend="gloo") == "cuda:0"


@pytest.mark.parametrize(
    ("hosts", "interface", "culprit"),
    [
        (["debian", "ubuntu"], None, "debian"),
        (["listed", "ubuntu"], None, "ubuntu"),
        (["listed", "unknown"], None, "unknown"),
        (["debian", "debian's clone"], None, "debian"),
        (["debian", "ubuntu"], "eth0", None),
        (["debian", "debian"], None, None),
        (["listed", "listed too"], None, None),
    ],
)
def test_all_machines_fail_if_one_resolves_to_loopback(hosts, interface, culprit, monkeypatch):
    addresses = {"debian": "127.0.1.1", "ubuntu": "::1", "listed": "192.0.2.1", "listed too": "192.0.2.2"}
    own, store = threading.local(), dist.HashStore()

    def resolve(host, *_, **__):
        if host not in addresses:
            raise socket.gaierror
        return [(None, None, None, "", (addresses[host], 0))]

    def check_rank(index):
        own.host = hosts[index]
        try:
            return check_reachable(store, index, len(hosts))
        except UserError as error:
            return str(error)

    monkeypatch.setattr(socket, "gethostname", lambda: own.host.removesuffix("'s clone"))
    interfaces = {host: {"eth0": [SimpleNamespace(family=socket.AF_INET, address=f"of {host}")]} for host in hosts}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces[own.host])
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv(IFNAME_ENV, interface) if interface else monkeypatch.delenv(IFNAME_ENV, raising=False)
    with ThreadPoolExecutor(2) as pool:
        for error in pool.map(check_rank, range(2)):
            assert (f"host name {culprit} " in error and "set GLOO_SOCKET_IFNAME" in error) if culprit else not error


def test_any_other_failure_to_connect_names_the_variable(monkeypatch):
    variables = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    for name, value in (variables | {IFNAME_ENV: "nonesuch0"}).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(UserError, match=r"nonesuch0.*set GLOO_SOCKET_IFNAME"), launch.torchrun_ranks("cpu"):
        pass
