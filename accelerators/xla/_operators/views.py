"""Views. To torch, every XLA tensor is contiguous, so a stride counts elements in row-major order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accelerators.xla._operators.copies import watched
from accelerators.xla._operators.generic import Stock, on_host


def split_with_sizes(stock: Stock, values: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    """https://github.com/pytorch/xla/issues/8640"""
    if not values.dim() or min(sizes, default=0) < 0 or sum(sizes) != values.size(dim):
        return stock(values, sizes, dim)  # It raises torch's own error.
    starts = itertools.accumulate(sizes, initial=0)
    return [torch.ops.aten.slice(values, dim, start, start + size) for start, size in zip(starts, sizes, strict=False)]


def slice_in_range(
    stock: Stock, values: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    """torch_xla refuses `values[-n:]` of fewer than n elements, which a sliding window's cache asks for."""
    start, end = (each and max(each, -values.size(dim)) for each in (start, end))
    return stock(values, dim, start, end, step)


def slice_scatter_in_range(stock: Stock, values: Tensor, source: Tensor, *position: Any) -> Any:
    scatter = Stock(stock.operator, lambda values, *position: stock(values, source, *position))
    return slice_in_range(scatter, values, *position)


def as_strided(stock: Stock, values: Tensor, size: list[int], stride: list[int], offset: int | None = None) -> Any:
    """torch_xla takes any strides for those of a transposed block. Other views are sliced, or else gathered."""
    if _is_block(size, stride):
        return stock(values, size, stride, offset)
    if 0 in size and not values.requires_grad:
        return values.new_empty(size)
    if (view := _sliced(values, size, stride, offset or 0)) is not None:
        return view
    return watched(values.reshape(-1)[_positions(size, stride, offset, values.device)], "as_strided")


def _sliced(values: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor | None:
    """The view as slices and reshapes, which torch_xla can write through. None if each row is not within its stride."""
    if 0 in size:
        return None
    axes = sorted((axis for axis, length in enumerate(size) if length > 1), key=lambda axis: -stride[axis])
    view = values.reshape(-1)
    for at, axis in enumerate(axes):
        rows, step = size[axis], stride[axis]
        if axis == axes[-1] and step:
            view = view[..., offset : offset + (rows - 1) * step + 1 : step]
            return view.permute([axes.index(each) for each in sorted(axes)]).view(size)
        start = min(offset, view.size(-1) - rows * step)
        offset -= start
        if start < 0 or offset + sum((size[each] - 1) * stride[each] for each in axes[at + 1 :]) >= step:
            return None
        view = view[..., start : start + rows * step].unflatten(-1, (rows, step))
    return view[offset : offset + 1].view(size)


def reshape_in_place(stock: Stock, values: Tensor, size: list[int], *args: Any, **kwargs: Any) -> Tensor:
    """After `squeeze_` and its like, torch_xla can go on reporting the old shape. This copy refreshes it."""
    stock(values, size, *args, **kwargs)
    if list(values.shape) != list(size):
        torch.ops.aten._copy_from_and_resize(values, values)
    return values


def as_strided_in_place(
    stock: Stock, values: Tensor, size: list[int], stride: list[int], offset: int | None = None
) -> Any:
    if _is_block(size, stride):
        return stock(values, size, stride, offset)
    torch.ops.aten._copy_from_and_resize(values.reshape(-1)[_positions(size, stride, offset, values.device)], values)
    return values


def expand(stock: Stock, values: Tensor, size: list[int], **options: Any) -> Any:
    """torch_xla's result is a copy. One that repeats no element may be written to, so it must be a view."""
    result = stock(values, size, **options)
    return values.view(result.shape) if result.numel() == values.numel() else result


def as_strided_copy(stock: Stock, values: Tensor, *layout: Any) -> Any:
    """Only its gradient is wrong."""
    return as_strided(stock, values.clone(), *layout) if values.requires_grad else stock(values, *layout)


def as_strided_scatter(
    stock: Stock, values: Tensor, source: Tensor, size: list[int], stride: list[int], offset: int | None = None
) -> Any:
    if values.requires_grad or source.requires_grad:
        return on_host(stock, values, source, size, stride, offset)
    positions = _positions(size, stride, offset, values.device)
    return values.reshape(-1).index_put((positions.view(-1),), source.reshape(-1)).view(values.shape)


def _is_block(size: list[int], stride: list[int]) -> bool:
    """Whether the view covers a range of elements, each once."""
    covered = 1
    for step, length in sorted(zip(stride, size, strict=True)):
        if length == 0 or (length > 1 and step != covered):
            return False
        covered *= length
    return min(stride, default=1) == 1


def _positions(size: list[int], stride: list[int], offset: int | None, device: torch.device) -> Tensor:
    positions = torch.tensor(offset or 0, device="cpu")
    for length, step in zip(size, stride, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(length, device="cpu") * step
    return positions.to(device)


def unfold(stock: Stock, values: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not values.dim():
        return values.reshape(1)[:size]
    layout = torch.empty(values.shape, device="meta").unfold(dim, size, step)
    if (view := _sliced(values, layout.shape, layout.stride(), 0)) is not None:
        return view
    windows = torch.arange(values.size(dim), device="cpu").unfold(0, size, step)
    dim %= values.dim()
    picked = values.index_select(dim, windows.flatten().to(values.device))
    picked = picked.view(*values.shape[:dim], *windows.shape, *values.shape[dim + 1 :])
    return watched(picked.movedim(dim + 1, -1), "unfold")


def diagonal(stock: Stock, values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """torch_xla writes to a diagonal correctly only in the last two dimensions."""
    return stock(values.movedim((dim1, dim2), (-2, -1)), offset, -2, -1)


def diagonal_scatter(
    stock: Stock, values: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Any:
    return stock(values.movedim((dim1, dim2), (-2, -1)), source, offset, -2, -1).movedim((-2, -1), (dim1, dim2))


def chunk_cat(stock: Stock, tensors: list[Tensor], dim: int, chunks: int) -> Tensor:
    """torch's kernel pads by writing to a view, which is lost below functionalization."""
    dim %= tensors[0].dim()
    padded = (
        torch.constant_pad_nd(each, [0] * (2 * (each.dim() - dim) - 1) + [-each.size(dim) % chunks]) for each in tensors
    )
    return torch.cat([each.reshape(*each.shape[:dim], chunks, -1) for each in padded], dim + 1)
