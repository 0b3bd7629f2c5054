"""A collective's argument, taken apart into leaves in an order that all ranks share."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from accelerators._utils.tensors import dtype_name
from accelerators._utils.tree import Path, map_leaves, show
from accelerators.distributed.collectives.scalars import Number
from accelerators.distributed.layout.dtensors import is_dtensor
from accelerators.errors import CollectiveError


class FlatTree:
    """Leaves are known by their paths, such as `data["loss"]`, and sorted by them: dict keys match by name."""

    def __init__(self, data: Any, *, rows_may_differ: bool = False) -> None:
        self._data = data
        self._rows_may_differ = rows_may_differ
        self._leaves: dict[str, Any] = {}
        map_leaves(self._add, data, "data", torch.Tensor)
        self.tensors: dict[str, torch.Tensor] = {}
        self.numbers: dict[str, Number] = {}
        for path in sorted(self._leaves):
            leaf = self._leaves[path]
            if isinstance(leaf, torch.Tensor):
                # In sorted order, because this is a collective of the DTensor's mesh.
                self.tensors[path] = _whole(leaf) if is_dtensor(leaf) else leaf
            elif leaf is not None:
                self.numbers[path] = leaf

    def rebuild(self, results: dict[str, Any]) -> Any:
        in_order = map(results.get, self._leaves)
        return map_leaves(lambda leaf, path: next(in_order), self._data, "data", torch.Tensor)

    def outline(self) -> tuple[object, ...]:
        """What must be the same on every rank, in a form that is quick to make and to hash."""
        tensors = self.tensors.values()
        shapes = [tensor.shape[1:] if self._rows_may_differ else tensor.shape for tensor in tensors]
        kinds = [tensor.dtype for tensor in tensors]
        return (*self.tensors, *kinds, *shapes, *[tensor.is_cpu for tensor in tensors], *self.numbers)

    def describe(self) -> dict[str, str]:
        """The same in words, by path."""
        words = dict.fromkeys(self.numbers, "a number")
        for path, tensor in self.tensors.items():
            shape = ["any", *tensor.shape[1:]] if self._rows_may_differ else list(tensor.shape)
            words[path] = f"{dtype_name(tensor.dtype)} of shape {shape} on {tensor.device.type}"
        return words

    def _add(self, leaf: Any, path: Path) -> None:
        name = show(path)
        if isinstance(leaf, torch.Tensor):
            if leaf.layout != torch.strided or leaf.is_nested or leaf.is_meta or leaf.is_quantized:
                raise CollectiveError(
                    f"{name} is not a dense tensor with values. Make it one, or send it as an object."
                )
        elif isinstance(leaf, numbers.Integral):
            leaf = leaf if isinstance(leaf, bool) else int(leaf)
        elif isinstance(leaf, numbers.Real):
            leaf = float(leaf)
        elif leaf is not None:
            raise CollectiveError(
                f"{name} is of type {type(leaf).__name__}, not a tensor or a number. "
                "Use broadcast_object or all_gather_object for it."
            )
        if name in self._leaves:
            raise CollectiveError(f"Two keys are both written {name}, so the ranks cannot match them. Use strings.")
        self._leaves[name] = leaf


def _whole(dtensor: torch.Tensor) -> torch.Tensor:
    from accelerators.distributed.layout.pieces import whole_of  # It imports DTensor, which takes a second.

    return whole_of(dtensor)


def by_dtype(tensors: dict[str, torch.Tensor]) -> dict[torch.dtype, dict[str, torch.Tensor]]:
    buckets: dict[torch.dtype, dict[str, torch.Tensor]] = defaultdict(dict)
    for path, tensor in tensors.items():
        buckets[tensor.dtype][path] = tensor
    return buckets


def flatten(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """A new flat tensor with all their elements."""
    parts = list(tensors)
    if all(part.dim() == 0 for part in parts):
        return torch.stack(parts)
    return torch.cat([part.reshape(-1) for part in parts])


def unflatten(flat: torch.Tensor, like: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if all(tensor.dim() == 0 for tensor in like.values()):
        views = dict(zip(like, flat.unbind(), strict=True))
    else:
        parts = flat.split([tensor.numel() for tensor in like.values()])
        views = {path: part.view(tensor.shape) for (path, tensor), part in zip(like.items(), parts, strict=True)}
    # On XLA a copy is free, whereas reading a view after the step would compile a graph.
    return {path: view.clone() for path, view in views.items()} if flat.device.type == "xla" else views
