"""Copying rows into a large tensor. `index_copy_`, the reference, moves one number at a time on a CPU."""

from torch import Tensor

from nmt.ops.native import kernels_for


def copy_rows(target: Tensor, places: Tensor, source: Tensor, origins: Tensor | None = None) -> None:
    """target[places] = source[origins], or all of source. The indices are contiguous, and must be in range."""
    kernels, rows = kernels_for(target), places.size(0)
    is_alike = source.dtype == target.dtype and source.shape[1:] == target.shape[1:]
    has_every_row = (source if origins is None else origins).size(0) == rows
    if not (kernels and is_alike and has_every_row and _has_whole_rows(target) and _has_whole_rows(source)):
        target.index_copy_(0, places, source if origins is None else source.index_select(0, origins))
        return
    unit = target.element_size()
    kernels(
        "copy_rows",
        *(target.data_ptr(), target.stride(0) * unit, places.data_ptr()),
        *(source.data_ptr(), source.stride(0) * unit, None if origins is None else origins.data_ptr()),
        *(rows, target.shape[1:].numel() * unit),
    )


def _has_whole_rows(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or (tensor.stride(0) > 0 and tensor[0].is_contiguous())
