"""The check on loading that chooses a GPU's backend, by decoding eight short sentences with this very model."""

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
from nmt.ops.parity import MismatchError, ParityCheckBackend

# (source length, output length, beam). Three slots force refills, and the first source spans several kernel tiles.
_SENTENCES, _SLOTS = ((37, 18, 4), (9, 2, 4), (8, 3, 4), (5, 5, 4), (3, 2, 4), (2, 4, 4), (1, 3, 4), (4, 4, 1)), 3
_MIN_MATCHING_FRACTION = 0.75  # cuBLAS may round differently in a graph, which can flip a near tie


def select_backend(
    members: Sequence[tuple[Model, torch.dtype]], make_replica: Callable[[], Replica], may_capture: bool
) -> tuple[Replica, Graphs | None]:
    """Use Triton if every kernel call matches the reference, and CUDA graphs if they then match eager steps."""

    def replica_with(backend: Callable[[torch.dtype], Backend]) -> Replica:
        for model, dtype in members:
            use_backend(model, backend(dtype))
        return make_replica()

    try:
        from nmt.ops.cuda.backend import TritonBackend

        expected = _decode_samples(replica_with(lambda dtype: ParityCheckBackend(TritonBackend(dtype))), None)
        replica = replica_with(TritonBackend)
    except Exception as error:  # Triton may be missing, lack a C compiler, or not know this GPU
        _warn_once("runs in plain PyTorch, without the faster Triton kernels", one_line(error))
        return replica_with(Backend), None
    try:
        graphs = graphs_for(replica.model, replica.device) if may_capture else None
        if graphs and np.mean(list(map(_matches, _decode_samples(replica, graphs), expected))) < _MIN_MATCHING_FRACTION:
            raise MismatchError("they give other results than eager steps")
    except Exception as error:
        _warn_once("goes on without CUDA graphs", one_line(error))
        return replica, None
    return replica, graphs


@cache  # training checks again at every validation
def _warn_once(fallback: str, cause: str) -> None:
    log.warning(f"Decoding {fallback}: {cause}")


def _decode_samples(replica: Replica, graphs: Graphs | None) -> Results:
    rng, segments = np.random.default_rng(0), []
    for length, limit, beam in _SENTENCES:
        options = RequestOptions(SearchConfig(beam=beam, max_output_length=limit, batch_size=_SLOTS), min_length=limit)
        source, *others = (rng.integers(one.size, size=length).tolist() for one in replica.sources)
        segments.append(options.segment(source, other_sources=others))
    with closing(Scheduler([Engine(replica, graphs)], replica.limits, shares_cores=False)) as scheduler:
        return scheduler.submit(segments)[0].result()


def _matches(actual: list[Candidate], expected: list[Candidate]) -> bool:
    return len(actual) == len(expected) and all(
        ours.tokens == theirs.tokens and math.isclose(ours.log_prob, theirs.log_prob, rel_tol=0.05, abs_tol=0.05)
        for ours, theirs in zip(actual, expected, strict=True)
    )
