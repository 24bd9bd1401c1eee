"""The engine on token ids, with no tokenizer."""

from contextlib import closing
from dataclasses import fields

from helpers import vocabulary

from nmt.decode.config import SearchConfig
from nmt.decode.engine.cuda_graphs import graphs_for
from nmt.decode.loading import start_engines
from nmt.decode.replica import Replica
from nmt.decode.request import RequestOptions


def scheduler_for(model, size=20, target=None, as_on_a_gpu=False, graphs=False):
    """As on a GPU, the host learns late what has ended, and steps are padded. Graphs need `cuda_stand_in`."""
    replica = Replica(model, [vocabulary(size)], target or vocabulary(size))
    replica.is_async |= as_on_a_gpu or graphs
    return start_engines(replica, graphs_for(model, replica.device) if graphs else None, alone=True)


def options(**keys):
    """They may be the fields of `RequestOptions` or of `SearchConfig`."""
    own = {field.name: keys.pop(field.name) for field in fields(RequestOptions) if field.name in keys}
    return RequestOptions(SearchConfig(**keys), **own)


def segments_for(sources, each=None, limits=None, **keys):
    """`each` has more arguments of `RequestOptions.segment` for each source."""
    shared = options(**keys)
    segments = [shared.segment(source, **own) for source, own in zip(sources, each or [{}] * len(sources), strict=True)]
    return [one._replace(limit=limit) for one, limit in zip(segments, limits, strict=True)] if limits else segments


def run(model, segments, size=20, **engine):
    with closing(scheduler_for(model, size, **engine)) as scheduler:
        return scheduler.submit(segments)[0].result()


def search(model, sources, size=20, **keys):
    return run(model, segments_for(sources, **keys), size)


def assert_same(found, expected, tolerance=1e-3):
    for ours, theirs in zip(found, expected, strict=True):
        assert [one.tokens for one in ours] == [one.tokens for one in theirs] != []
        assert all(abs(one.log_prob - other.log_prob) <= tolerance for one, other in zip(ours, theirs, strict=True))
