"""CUDA graphs for a CPU: a capture records torch's operations, and a replay runs them on the same buffers."""

from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

NEED_THE_HOST = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "lift_fresh"}


class Recorder(TorchDispatchMode):
    """Stands in for the capturing stream. A mode that `capture_begin` entered would end with its `inference_mode`."""

    latest = None

    def __init__(self, stream):
        super().__init__()
        self.calls, self.overwritten, Recorder.latest = [], [], self

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in NEED_THE_HOST:
            raise RuntimeError(f"{operation} is not permitted when stream is capturing\nand more advice")
        if torch.Tag.inplace_view in operation.tags or operation.namespace == "profiler":  # it launches no kernel
            return operation(*args, **kwargs or {})
        schema = operation._schema.arguments
        given = dict(zip((one.name for one in schema), args, strict=False)) | (kwargs or {})
        written = tree_leaves([given[one.name] for one in schema if one.alias_info and one.alias_info.is_write])
        self.overwritten += [(tensor.detach(), tensor.detach().clone()) for tensor in written]
        result = operation(*args, **kwargs or {})
        self.calls.append(tree_map_only(torch.Tensor, torch.Tensor.detach, (operation, args, kwargs or {}, result)))
        return result


class Graph:
    """As in CUDA, a capture changes no tensor, and a replay runs the same operations on the same memory."""

    captures = replays = pools = 0
    may_go_back = False

    def capture_begin(self, pool, capture_error_mode):
        Graph.captures += 1
        Graph.pools += pool is None
        self._pool, self._recorder = pool or Mock(), Recorder.latest
        self._pool.owner = id(self)

    def capture_end(self):
        pass

    def pool(self):
        return self._pool

    @torch.no_grad()
    def replay(self):
        assert Graph.may_go_back or self._pool.owner == id(self), "a later graph has taken the memory"
        Graph.replays += 1
        for operation, args, kwargs, recorded in self._recorder.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():  # else a view, or in place
                    old.copy_(new)


def install(monkeypatch):
    monkeypatch.setattr("nmt.decode.engine.cuda_graphs._DEVICE_TYPE", "cpu")
    monkeypatch.delenv("NMT_CUDA_GRAPHS", raising=False)
    parts = {"CUDAGraph": Graph, "Stream": Mock(), "current_stream": Mock(), "empty_cache": Mock()}
    for name, part in (parts | {"stream": Recorder}).items():
        monkeypatch.setattr(torch.cuda, name, part)
    Graph.captures = Graph.replays = Graph.pools = 0
