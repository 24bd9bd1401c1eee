"""Launching the ranks of a run on this machine, or joining those that torchrun started."""

import atexit
import ipaddress
import json
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist

from nmt.errors import UserError, one_line
from nmt.parallel.children import spawn_children, wait_for_results
from nmt.parallel.devices import Devices, choose_devices
from nmt.parallel.ranks import TIMEOUT, Ranks
from nmt.parallel.signals import deferred_signals
from nmt.parallel.watchdog import Watchdog

Result = TypeVar("Result")

IFNAME_ENV = "GLOO_SOCKET_IFNAME"
_IFNAME_HINT = f"on each machine, set {IFNAME_ENV} to the network interface that reaches the others, such as eth0"


def check_reachable(store: dist.Store, rank: int, world_size: int) -> None:
    """Fail on all ranks if one node's host name resolves to loopback, as it does on Debian and Ubuntu (127.0.1.1).

    Gloo listens at that address, so one rank would fail to connect while the others waited for half an hour.
    """
    host = socket.gethostname()
    addresses = [ip.address for nic in psutil.net_if_addrs().values() for ip in nic if ip.family == socket.AF_INET]
    is_isolated = not os.environ.get(IFNAME_ENV) and _is_loopback(host)
    store.set(f"nmt/host/{rank}", json.dumps([host, sorted(addresses), is_isolated]))
    hosts = [json.loads(entry) for entry in store.multi_get([f"nmt/host/{other}" for other in range(world_size)])]
    isolated = [name for name, _, is_isolated in hosts if is_isolated]
    if isolated and any(other[:2] != hosts[0][:2] for other in hosts):  # cloned VMs may share a name
        raise UserError(f"the host name {isolated[0]} resolves to an address that only it can reach; {_IFNAME_HINT}")


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return True  # Gloo then falls back to loopback
    return ipaddress.ip_address(addresses[0][4][0]).is_loopback


def run_ranks(work: Callable[[Ranks], Result], devices: Sequence[torch.device]) -> Result | None:
    """Run `work` once per device, in a child process for each if there are several. Return rank 0's result.

    The parent is not a rank, so no collective can block it. It notices a failure and kills the other ranks.
    """
    if len(devices) == 1:
        return work(Ranks(devices[0]))
    with deferred_signals() as signals, TemporaryDirectory() as folder, spawn_children("rank", devices) as children:
        try:
            for rank, child in enumerate(children):
                child.send(partial(_run_rank, work, devices, rank, f"{folder}/rendezvous"))
            wait_for_results(children, signals)
            children[0].send(None)
            result: Result = children[0].result()
            return result
        except UserError:
            # Ranks that exit on our SIGTERM are expected. Report any other failure, such as that of the final save.
            if not (signals and any(child.was_terminated for child in children)):
                raise
    return None


def _run_rank(
    work: Callable[[Ranks], Result], devices: Sequence[torch.device], rank: int, store_path: str
) -> Callable[[None], Result]:
    """Return the child's handler, which answers with the result."""
    # By default Gloo listens at the host name's address, which may be public or may not resolve.
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ[IFNAME_ENV] = loopback
    store = dist.FileStore(store_path, len(devices))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(devices), timeout=TIMEOUT)
    result = work(Ranks.join(devices[rank]))
    return lambda _: result


def is_under_torchrun() -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def torchrun_ranks(devices: Devices) -> Iterator[Ranks]:
    """Join torchrun's ranks. There is no common parent, so a watchdog raises a UserError if another rank fails."""
    device = local_device(devices)
    if not dist.is_initialized():  # it stays initialized, since a second init would read stale addresses
        _connect()
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    ranks = Ranks.join(device)
    if device.type == "cuda" and str(devices).lower() == "auto" and dist.get_backend(ranks.device_group) == "gloo":
        raise UserError("several ranks have the same GPU; lower --nproc-per-node, or give devices=cuda:0 to share it")
    with Watchdog(ranks.rank, ranks.world_size):
        yield ranks
    ranks.leave()


@cache  # without torchrun's agent, as under srun, rank 0's object is the server, and must stay
def torchrun_store() -> dist.Store:
    try:
        return next(dist.rendezvous("env://", timeout=dist.default_pg_timeout))[0]
    except (RuntimeError, ValueError) as error:
        raise UserError(f"the ranks cannot meet ({one_line(error)}); check MASTER_ADDR and MASTER_PORT") from None


def _connect() -> None:
    store, rank, world_size = torchrun_store(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        check_reachable(store, rank, world_size)
        dist.init_process_group("gloo", store=dist.PrefixStore("default_pg", store), rank=rank, world_size=world_size)
    except RuntimeError as error:
        raise UserError(f"the ranks cannot connect to each other ({one_line(error)}); {_IFNAME_HINT}") from None


def local_device(devices: Devices) -> torch.device:
    """Pick this rank's device. `devices` lists one node's devices, names this rank's, or counts local or all ranks."""
    local_rank = int(os.environ["LOCAL_RANK"])
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0))  # not every launcher sets it
    name, gpus = str(devices).lower(), torch.cuda.device_count()
    if name in ("auto", "cuda", os.environ["WORLD_SIZE"]) or (name == str(local_world_size) and gpus == 1):
        if 1 < gpus < local_world_size:
            raise UserError(f"torchrun started {local_world_size} ranks here for {gpus} GPUs; lower --nproc-per-node")
        # SLURM may show each task only its own GPU.
        return choose_devices(f"cuda:{local_rank % max(gpus, 1)}" if gpus or name == "cuda" else "cpu")[0]
    chosen = choose_devices(devices)
    if local_world_size and len(chosen) != local_world_size and (len(chosen) > 1 or name == "1"):
        raise UserError(f"devices={devices}, but torchrun started {local_world_size} rank(s) here; leave out devices")
    return chosen[local_rank % len(chosen)]
