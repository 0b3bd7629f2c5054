"""`Device.to`: moving data to a device without losing a value."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from typing import Any, TypeVar, cast

import torch
from torch.nn.utils.rnn import PackedSequence

from accelerators._utils.tensors import dtype_name, dtype_named, out_of_range
from accelerators._utils.tree import Path, map_leaves, show
from accelerators.dtypes import DTypePolicy
from accelerators.errors import DTypeError

T = TypeVar("T")

_LEAVES = (torch.Tensor, torch.nn.Module, PackedSequence)


class Transfer:
    """Moves data to one device under its dtype policy."""

    def __init__(self, name: str, device: torch.device, policy: DTypePolicy) -> None:
        self._name = name
        self._device = device
        self._to_cpu = device.type == "cpu"
        self._replaced = {dtype_named(wide): dtype_named(narrow) for wide, narrow in policy.replaced.items()}
        self._stored = {dtype_named(wide): dtype_named(narrow) for wide, narrow in policy.narrowed.items()}
        self._stored |= self._replaced
        self._warned: set[torch.dtype] = set()

    def move(self, data: T, non_blocking: bool) -> T:
        return cast(T, map_leaves(self._move_async if non_blocking else self._move, data, "batch", _LEAVES))

    def _move_async(self, leaf: Any, path: Path) -> Any:
        return self._move(leaf, path, non_blocking=True)

    def _move(self, leaf: Any, path: Path, non_blocking: bool = False) -> Any:
        if isinstance(leaf, torch.Tensor):
            if self._stored and leaf.dtype in self._stored and leaf.device != self._device:
                self._check(leaf, path)
                leaf = leaf.to(self._replaced.get(leaf.dtype, leaf.dtype))
            if self._to_cpu:
                # A copy to the host always blocks: otherwise it could be read before it has arrived.
                return leaf if leaf.is_cpu else leaf.cpu()
            return leaf.to(self._device, non_blocking=non_blocking)
        if isinstance(leaf, torch.nn.Module):
            return self._move_module(leaf, "module" if isinstance(path, str) else show(path))
        if isinstance(leaf, PackedSequence):
            # Its batch sizes must stay on the host.
            return leaf._replace(data=self._move(leaf.data, path)).to(self._device)  # type: ignore[arg-type]
        if hasattr(type(leaf), "to"):
            return copy.copy(leaf).to(self._device)
        return leaf

    def _move_module(self, module: torch.nn.Module, root: str) -> torch.nn.Module:
        tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        names_of: dict[int, list[str]] = defaultdict(list)
        for name, tensor in tensors:
            names_of[id(tensor)].append(name)
            if tensor.dtype in self._stored and tensor.device != self._device:
                self._check(tensor, f"{root}.{name}")
        # Only after every check has passed, so that a refused module is left as it was.
        for _, tensor in tensors:
            if tensor.dtype in self._replaced:
                tensor.data = tensor.data.to(self._replaced[tensor.dtype])
        module = module.to(self._device)
        for first, *others in names_of.values():
            for name in others:
                setattr(*_owner(module, name), getattr(*_owner(module, first)))
        return module

    def _check(self, tensor: torch.Tensor, path: Path) -> None:
        if tensor.numel() == 0 or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            return
        stored = self._stored[tensor.dtype]
        values = tensor.detach().cpu()
        values = values.coalesce().values() if values.is_sparse else values
        inexact = stored.is_floating_point or stored.is_complex
        value = _overflowing(values, stored) if inexact else out_of_range(values, stored)
        if value is not None:
            raise DTypeError(
                f"{show(path)} holds {value}, but {self._name} stores {dtype_name(tensor.dtype)} as "
                f"{dtype_name(stored)}, which cannot hold that. Keep it on the CPU, or map it to smaller numbers first."
            )
        if inexact and tensor.dtype not in self._warned:
            self._warned.add(tensor.dtype)
            warnings.warn(
                f"{self._name} stores {dtype_name(tensor.dtype)} as {dtype_name(stored)}, so {show(path)} loses "
                f"precision. Cast it to {dtype_name(stored)} yourself, or keep it on the CPU.",
                stacklevel=2,
            )


def _overflowing(values: torch.Tensor, stored: torch.dtype) -> complex | None:
    """A finite value that would become infinite."""
    found = values[values.to(stored).isinf() & values.isfinite()]
    return found[0].item() if found.numel() else None


def _owner(module: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    parent, _, attribute = name.rpartition(".")
    return module.get_submodule(parent), attribute
