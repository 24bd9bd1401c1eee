"""Starting a run's ranks on this machine, or joining those that torchrun has started.

Gloo listens at the address of the machine's name. Debian and Ubuntu make that 127.0.1.1, out of others' reach.
"""

import atexit
import ipaddress
import json
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory

import psutil
import torch
import torch.distributed as dist

from nmt.errors import UserError, one_line
from nmt.parallel.children import spawn_children, wait_for_results
from nmt.parallel.devices import Devices, choose_devices
from nmt.parallel.ranks import TIMEOUT, Ranks
from nmt.parallel.signals import deferred_signals
from nmt.parallel.watchdog import Watchdog

INTERFACE = "GLOO_SOCKET_IFNAME"
ADVICE = f"on each machine, set {INTERFACE} to the network interface that reaches the others, such as eth0"


def stay_on_loopback() -> None:
    """For ranks on one machine, whose name's address may as well be public or unknown."""
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ[INTERFACE] = loopback


def check_reachable(store: dist.Store, index: int, count: int) -> None:
    """All ranks learn it through the store. Left to Gloo, one fails to connect, and the others wait half an hour."""
    host = socket.gethostname()
    addresses = [one.address for own in psutil.net_if_addrs().values() for one in own if one.family == socket.AF_INET]
    is_hidden = not os.environ.get(INTERFACE) and _is_loopback(host)
    store.set(f"nmt/host/{index}", json.dumps([host, sorted(addresses), is_hidden]))  # clones may have one name
    ranks = [json.loads(entry) for entry in store.multi_get([f"nmt/host/{rank}" for rank in range(count)])]
    hidden = [name for name, _, is_hidden in ranks if is_hidden]
    if hidden and any(rank[:2] != ranks[0][:2] for rank in ranks):
        raise UserError(f"the host name {hidden[0]} resolves to no address that other machines can reach; {ADVICE}")


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return True  # which Gloo falls back on
    return ipaddress.ip_address(addresses[0][4][0]).is_loopback


def run_ranks(work: Callable[[Ranks], None], devices: Sequence[torch.device]) -> None:
    """Run `work` once for each device. With several, this process only watches, so no collective can hold it up."""
    if len(devices) == 1:
        work(Ranks(devices[0]))
        return
    with deferred_signals() as signals, TemporaryDirectory() as folder, spawn_children("rank", devices) as children:
        try:
            for index, child in enumerate(children):
                child.send(partial(_run_rank, work, devices, index, f"{folder}/meeting"))
            wait_for_results(children, signals)
        except UserError:
            # The ranks end by our SIGTERM. Any other failure, as of their last save, is news.
            if not (signals and any(child.was_terminated for child in children)):
                raise


def _run_rank(work: Callable[[Ranks], None], devices: Sequence[torch.device], index: int, meeting: str) -> None:
    stay_on_loopback()
    store = dist.FileStore(meeting, len(devices))
    dist.init_process_group("gloo", store=store, rank=index, world_size=len(devices), timeout=TIMEOUT)
    work(Ranks.join(devices[index]))


def is_under_torchrun() -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def torchrun_ranks(devices: Devices) -> Iterator[Ranks]:
    """This process as one of torchrun's ranks. If another fails, a UserError gives the cause."""
    device = _own_device(devices, int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 0)))
    if not dist.is_initialized():  # it stays so, since a second start would find the first one's addresses
        _connect()
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    ranks = Ranks.join(device)
    if device.type == "cuda" and str(devices).lower() == "auto" and dist.get_backend(ranks.device_group) == "gloo":
        raise UserError("several ranks have the same GPU; lower --nproc-per-node, or give devices=cuda:0 to share it")
    with Watchdog(ranks.rank, ranks.world_size):
        yield ranks
    ranks.leave()


def _connect() -> None:
    try:
        store, index, count = next(dist.rendezvous("env://", timeout=dist.default_pg_timeout))
    except (RuntimeError, ValueError) as error:
        raise UserError(f"the ranks cannot meet ({one_line(error)}); check MASTER_ADDR and MASTER_PORT") from None
    try:
        check_reachable(store, index, count)
        dist.init_process_group("gloo", store=dist.PrefixStore("default_pg", store), rank=index, world_size=count)
    except RuntimeError as error:
        raise UserError(f"the ranks cannot connect to each other ({one_line(error)}); {ADVICE}") from None


def _own_device(devices: Devices, local_index: int, local_count: int) -> torch.device:
    """`devices` describes one machine's ranks. A lone name is this rank's, and a count may be that of all ranks.

    `local_count` is 0 where the launcher does not tell it.
    """
    name, gpus = str(devices).lower(), torch.cuda.device_count()
    if name in ("auto", "cuda", os.environ["WORLD_SIZE"]) or (name == str(local_count) and gpus == 1):
        if 1 < gpus < local_count:
            raise UserError(f"torchrun started {local_count} ranks here for {gpus} GPUs; lower --nproc-per-node")
        # SLURM may show each task only its own GPU.
        return choose_devices(f"cuda:{local_index % max(gpus, 1)}" if gpus or name == "cuda" else "cpu")[0]
    chosen = choose_devices(devices)
    if local_count and len(chosen) != local_count and (len(chosen) > 1 or name == "1"):
        raise UserError(f"devices={devices}, but torchrun started {local_count} rank(s) here; leave out devices")
    return chosen[local_index % len(chosen)]
