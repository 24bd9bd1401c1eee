"""Averaging the ranks' gradients."""

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from nmt.parallel.ranks import Ranks

_ONE_BUCKET_MB = 2**20  # an exchange that takes the rank's own core cannot overlap, so each bucket only adds a wait


def data_parallel(module: nn.Module, ranks: Ranks, uses_every_parameter: bool) -> DistributedDataParallel:
    shares_memory = ranks.shared_memory and ranks.is_one_machine and ranks.device.type == "cpu"
    wrapped = DistributedDataParallel(
        module,
        process_group=ranks.gradients,
        find_unused_parameters=not uses_every_parameter,
        gradient_as_bucket_view=True,
        bucket_cap_mb=_ONE_BUCKET_MB if shares_memory else None,
    )
    if shares_memory:
        wrapped.register_comm_hook(ranks, _through_shared_memory)
    return wrapped


def _through_shared_memory(ranks: Ranks, bucket: dist.GradBucket) -> Future[Tensor]:
    assert ranks.shared_memory
    ranks.shared_memory.average(gradients := bucket.buffer())
    (done := Future[Tensor]()).set_result(gradients)
    return done
