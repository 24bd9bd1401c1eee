"""Sharing one input between torchrun's ranks.

Each rank reads the whole input, and claims the next window whenever it has room for one, so a fast machine does more.
The results go through torchrun's store to rank 0, which alone writes.
"""

from collections.abc import Iterable, Iterator
from itertools import repeat

from nmt.decode.files.fingerprint import Fingerprint, describe_differences
from nmt.decode.files.results import WindowResult
from nmt.errors import UserError
from nmt.parallel.store_group import StoreGroup


def check_same_work(group: StoreGroup, fingerprint: Fingerprint) -> None:
    first, *others = group.all_gather(fingerprint)
    for rank, other in enumerate(others, 1):
        if differences := describe_differences(first, other):
            raise UserError(
                f"rank {rank} does not match rank 0: {differences}; give every machine the same files and options"
            )


def claim_windows(group: StoreGroup) -> Iterator[bool]:
    """For each window that is left to translate, yield whether it is this rank's."""
    previous = 0
    while True:
        claimed = group.add("windows")
        yield from repeat(False, claimed - previous - 1)
        yield True
        previous = claimed


def gather_results(group: StoreGroup, own: Iterable[WindowResult], lines: range) -> Iterator[WindowResult]:
    """On rank 0, yield all ranks' results for `lines`, in order. On the others, send them there."""
    next_line = lines.start

    def has_next() -> bool:
        return group.has(f"result/{next_line}")

    def receive_ready() -> Iterator[WindowResult]:
        nonlocal next_line
        while group.rank == 0 and has_next():
            yield (result := WindowResult(*group.receive(f"result/{next_line}")))
            next_line = result.next_line

    for result in own:
        group.send(f"result/{result.first_line}", result)
        yield from receive_ready()
    group.add("finished")
    while group.rank == 0 and next_line < lines.stop:
        group.wait_for(lambda: has_next() or group.add("finished", 0) == group.world_size)
        if not has_next():
            raise UserError(f"no rank has found line {next_line} of the input; do not change it during a run")
        yield from receive_ready()
