"""Host copies of device tensors, which share storage wherever the originals do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import torch

from accelerators._utils.tensors import as_bytes


def stage_to_cpu(tensors: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """The copies, by the `id` of each original."""
    families = defaultdict(list)
    for tensor in tensors:
        families[_storage_of(tensor)].append(tensor)
    staged: dict[int, torch.Tensor] = {}
    for family in families.values():
        copies = [tensor.detach().cpu() for tensor in family]
        staged |= zip(map(id, family), _sharing(family, copies) if len(family) > 1 else copies, strict=True)
    return staged


def _storage_of(tensor: torch.Tensor) -> object:
    # Not data_ptr(), which is 0 for every tensor of a lazy device.
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:
        return id(tensor)
    # A functionalised tensor, as on XLA, makes up its offset, so a slice cannot be placed.
    if torch._is_functional_tensor(tensor) and tensor.nbytes != storage.nbytes():
        return id(tensor)
    return storage._cdata, tensor.dtype


def _sharing(family: list[torch.Tensor], copies: list[torch.Tensor]) -> list[torch.Tensor]:
    """Views of one buffer, laid out as on the device. XLA makes up its strides, so the outcome is checked."""
    with suppress(RuntimeError):
        start = min(int(tensor.storage_offset()) for tensor in family)
        buffer = copies[0].new_zeros(max(map(_end, family)) - start)
        views = [buffer.as_strided(each.shape, each.stride(), each.storage_offset() - start) for each in family]
        for view, copy in zip(views, copies, strict=True):
            view.copy_(copy)
        if all(torch.equal(as_bytes(view), as_bytes(copy)) for view, copy in zip(views, copies, strict=True)):
            return views
    return copies


def _end(tensor: torch.Tensor) -> int:
    reach = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1
