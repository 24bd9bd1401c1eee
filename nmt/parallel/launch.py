"""Starting a run's ranks on this machine, or joining those that torchrun has started."""

import atexit
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from nmt.errors import UserError
from nmt.parallel.children import await_answers, children_for
from nmt.parallel.devices import Devices, choose_devices
from nmt.parallel.lifeline import Lifeline
from nmt.parallel.ranks import TIMEOUT, Ranks
from nmt.parallel.signals import deferred_signals


def run_ranks(work: Callable[[Ranks], None], devices: Sequence[torch.device]) -> None:
    """Run `work` once for each device. With several, this process only watches, so no collective can hold it up."""
    if len(devices) == 1:
        work(Ranks(devices[0]))
        return
    with deferred_signals() as signals, TemporaryDirectory() as folder, children_for("rank", devices) as children:
        try:
            for index, child in enumerate(children):
                child.send(partial(_run_rank, work, devices, index, f"{folder}/meeting"))
            await_answers(children, signals)
        except UserError:
            # The ranks end by our SIGTERM. Any other failure, as of their last save, is news.
            if not (signals and any(child.was_terminated for child in children)):
                raise


def _run_rank(work: Callable[[Ranks], None], devices: Sequence[torch.device], index: int, meeting: str) -> None:
    # Left to itself, Gloo listens at the address of the machine's name, which may be public or unknown.
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
    store = dist.FileStore(meeting, len(devices))
    dist.init_process_group("gloo", store=store, rank=index, world_size=len(devices), timeout=TIMEOUT)
    work(Ranks.join(devices[index], len(devices)))


def is_under_torchrun() -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def torchrun_ranks(devices: Devices) -> Iterator[Ranks]:
    """This process as one of torchrun's ranks. If another fails, a UserError gives the cause."""
    local_index, local_count = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = _own_device(devices, local_index, local_count)
    if not dist.is_initialized():  # it stays so, since a second start would find the first one's addresses
        dist.init_process_group("gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    ranks = Ranks.join(device, local_count)
    with Lifeline(ranks.index, ranks.count):
        yield ranks
    ranks.leave()


def _own_device(devices: Devices, local_index: int, local_count: int) -> torch.device:
    """`devices` describes one machine's ranks. A lone name is this rank's, and a count may be that of all ranks."""
    if str(devices).lower() in ("auto", "cuda", os.environ["WORLD_SIZE"]):
        if 0 < (gpus := torch.cuda.device_count()) < local_count:
            raise UserError(f"torchrun started {local_count} ranks here for {gpus} GPU(s); lower --nproc-per-node")
        return choose_devices(f"cuda:{local_index}" if gpus or str(devices).lower() == "cuda" else "cpu")[0]
    chosen = choose_devices(devices)
    if len(chosen) != local_count and (len(chosen) > 1 or str(devices) == "1"):
        raise UserError(f"devices={devices}, but torchrun started {local_count} rank(s) here; leave out devices")
    return chosen[local_index % len(chosen)]
