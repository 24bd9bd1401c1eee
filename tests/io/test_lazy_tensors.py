"""Lazy tensors read what torch and safetensors read."""

from zipfile import ZIP_DEFLATED, ZipFile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.testing import assert_close

from nmt import UserError
from nmt.io import lazy_tensors
from nmt.io.lazy_tensors import LazyTensor, concatenate, load_all, open_pickled, open_safetensors


def samples():
    return {
        "matrix": torch.randn(7, 5),
        "half": torch.randn(3, 3).bfloat16(),
        "flags": torch.rand(9) > 0.5,
        "count": torch.tensor(3),
        "empty": torch.zeros(0, 4),
    }


@pytest.mark.parametrize("kind", ["safetensors", "zip", "legacy", "stored again", "deflated"])
def test_whole_tensors_and_chunks(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_tensors, "_CHUNK_ELEMENTS", 11)
    tensors, path = samples(), tmp_path / "file"
    if kind == "safetensors":
        save_file(tensors, path)
    else:
        matrix = tensors["matrix"]
        tensors |= {"tied": matrix, "rows": matrix[2:], "columns": matrix[1:, 1::2], "transposed": matrix.T}
        torch.save(tensors, path, _use_new_zipfile_serialization=kind != "legacy")
    if kind in ("stored again", "deflated"):
        with ZipFile(path) as old, ZipFile(path := tmp_path / "new", "w", ZIP_DEFLATED * (kind == "deflated")) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    opened = open_safetensors(path)[0] if kind == "safetensors" else open_pickled(path)
    assert_close(load_all(opened), tensors, rtol=0, atol=0)
    for name in tensors.keys() - {"count", "empty"}:
        opened[name].load().zero_()
        assert torch.cat(list(opened[name].chunks())).equal(tensors[name])


@given(*[st.integers(0, 12)] * 3)
def test_rows_of_a_concatenation(skipped, start, length):
    first, second, rows = torch.randn(5, 2).half(), torch.randn(7, 2), slice(start, start + length)
    joined = concatenate(LazyTensor.of(first), LazyTensor.of(second)).skip(skipped)
    assert joined[rows].equal(torch.cat([first, second])[skipped:][rows])


def test_a_replaced_file_is_still_read_and_a_truncated_one_is_named(tmp_path):
    save_file({"a": (old := torch.randn(9000))}, path := tmp_path / "file")
    opened, _ = open_safetensors(path)
    save_file({"a": old + 1}, tmp_path / "new")
    (tmp_path / "new").replace(path)
    assert opened["a"].load().equal(old)
    opened, _ = open_safetensors(path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UserError, match="it is truncated"):
        opened["a"].load()
