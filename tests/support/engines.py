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
    """With `as_on_a_gpu`, the host reads results one sync late, and steps are padded. Graphs need `mock_cuda`."""
    replica = Replica(model, [vocabulary(size)], target or vocabulary(size))
    replica.is_async |= as_on_a_gpu or graphs
    return start_engines(replica, graphs_for(model, replica.device) if graphs else None, alone=True)


def request_options(**options):
    """It takes the fields of `RequestOptions` or of `SearchConfig`."""
    extra = {field.name: options.pop(field.name) for field in fields(RequestOptions) if field.name in options}
    return RequestOptions(SearchConfig(**options), **extra)


def segments_for(sources, each=None, limits=None, **options):
    """`each` has more arguments of `RequestOptions.segment` for each source."""
    shared = request_options(**options)
    segments = [
        shared.segment(source, **extra) for source, extra in zip(sources, each or [{}] * len(sources), strict=True)
    ]
    return [one._replace(limit=limit) for one, limit in zip(segments, limits, strict=True)] if limits else segments


def run(model, segments, size=20, **engine):
    with closing(scheduler_for(model, size, **engine)) as scheduler:
        return scheduler.submit(segments)[0].result()


def search(model, sources, size=20, **options):
    return run(model, segments_for(sources, **options), size)


def assert_same(results, expected, tolerance=1e-3):
    for ours, theirs in zip(results, expected, strict=True):
        assert [one.tokens for one in ours] == [one.tokens for one in theirs] != []
        assert all(abs(one.log_prob - other.log_prob) <= tolerance for one, other in zip(ours, theirs, strict=True))
