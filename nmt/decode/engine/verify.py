"""Choosing a GPU's backend. The kernels and the graphs run only if they agree with the reference, on this model."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache

import numpy as np
import torch

from nmt.decode.config import SearchConfig
from nmt.decode.engine.cuda_graphs import Graphs, graphs_for
from nmt.decode.engine.engine import Engine
from nmt.decode.engine.scheduler import Scheduler
from nmt.decode.replica import Replica
from nmt.decode.request import Candidate, RequestOptions, Results
from nmt.errors import one_line
from nmt.log import log
from nmt.models.contract import Model
from nmt.models.prepacking import use_backend
from nmt.ops.backend import Backend
from nmt.ops.parity import ComparedBackend, MismatchError

# Each source's length, its output's, and the beam. They take turns in three slots, and the first spans several tiles.
_SENTENCES, _SLOTS = ((37, 18, 4), (9, 2, 4), (8, 3, 4), (5, 5, 4), (3, 2, 4), (2, 4, 4), (1, 3, 4), (4, 4, 1)), 3
_LEAST_SHARE_ALIKE = 0.75  # in a graph, cuBLAS may round otherwise, and so tip a near tie


def select_backend(
    members: Sequence[tuple[Model, torch.dtype]], make_replica: Callable[[], Replica], may_capture: bool
) -> tuple[Replica, Graphs | None]:
    """The members are on their device. Each kernel is compared at every call, and then the graphs with the kernels."""

    def replica_with(backend: Callable[[torch.dtype], Backend]) -> Replica:
        for model, dtype in members:
            use_backend(model, backend(dtype))
        return make_replica()

    try:
        from nmt.ops.cuda.backend import TritonBackend

        expected = _trial(replica_with(lambda dtype: ComparedBackend(TritonBackend(dtype))), None)
        replica = replica_with(TritonBackend)
    except Exception as error:  # Triton may be missing, lack a C compiler, or not know this GPU
        _warn_once("runs in plain PyTorch, without the faster Triton kernels", one_line(error))
        return replica_with(Backend), None
    try:
        graphs = graphs_for(replica.model, replica.device) if may_capture else None
        if graphs and np.mean(list(map(_are_alike, _trial(replica, graphs), expected))) < _LEAST_SHARE_ALIKE:
            raise MismatchError("they give other results than plain steps")
    except Exception as error:
        _warn_once("goes on without CUDA graphs", one_line(error))
        return replica, None
    return replica, graphs


@cache  # training validates again and again
def _warn_once(effect: str, cause: str) -> None:
    log.warning(f"Decoding {effect}: {cause}")


def _trial(replica: Replica, graphs: Graphs | None) -> Results:
    draw, segments = np.random.default_rng(0), []
    for length, limit, beam in _SENTENCES:
        options = RequestOptions(SearchConfig(beam=beam, max_output_length=limit, batch_size=_SLOTS), min_length=limit)
        source, *others = (draw.integers(one.size, size=length).tolist() for one in replica.sources)
        segments.append(options.segment(source, other_sources=others))
    with closing(Scheduler([Engine(replica, graphs)], replica.limits, shares_cores=False)) as scheduler:
        return scheduler.submit(segments)[0].result()


def _are_alike(found: list[Candidate], expected: list[Candidate]) -> bool:
    return len(found) == len(expected) and all(
        ours.tokens == theirs.tokens and math.isclose(ours.log_prob, theirs.log_prob, rel_tol=0.05, abs_tol=0.05)
        for ours, theirs in zip(found, expected, strict=True)
    )
