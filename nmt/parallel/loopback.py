"""Gloo listens at the address of the machine's name. Debian and Ubuntu make that 127.0.1.1, out of others' reach."""

import ipaddress
import json
import os
import socket

import psutil
import torch.distributed as dist

from nmt.errors import UserError

INTERFACE = "GLOO_SOCKET_IFNAME"
ADVICE = f"on each machine, set {INTERFACE} to the network interface that reaches the others, such as eth0"


def stay_on_loopback() -> None:
    """For ranks on one machine, whose name's address may as well be public or unknown."""
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ[INTERFACE] = loopback


def refuse_loopback(store: dist.Store, index: int, count: int) -> None:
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
