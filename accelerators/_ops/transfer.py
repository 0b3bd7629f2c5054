"""`Device.to`: moving data to a device without losing a value."""

from __future__ import annotations

import warnings
from abc import ABC
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from accelerators._ops.module_move import MovedBuffers, move_module
from accelerators._utils.copying import independent_copy
from accelerators._utils.tensors import dtype_name, dtype_named, out_of_range
from accelerators._utils.tree import Path, is_standard_container, map_leaves, show
from accelerators.dtypes import DTypePolicy
from accelerators.errors import DTypeError

T = TypeVar("T")


class _HasOwnTo(ABC):  # noqa: B024
    """Any class with a `to` method, other than a standard container, whose items are moved one by one."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None)) and not is_standard_container(kind)


_LEAVES = (torch.Tensor, torch.nn.Module, PackedSequence, _HasOwnTo)
# torch's optimizers keep these counters on the host, unless they are fused or capturable.
_HOST_STATE = ("step", "mu_product")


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

    def move(self, data: T, non_blocking: bool, path: Path = "batch") -> T:
        buffers: MovedBuffers = {}

        def move_leaf(leaf: Any, path: Path) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return self._move_object(leaf, path, non_blocking, buffers)
            if self._stored and leaf.dtype in self._stored and leaf.device != self._device:
                self._check(leaf, path)
                leaf = leaf.to(self._replaced.get(leaf.dtype, leaf.dtype))
            if self._to_cpu:
                # A copy to the host always blocks: otherwise it could be read before it has arrived.
                return leaf if leaf.is_cpu else leaf.cpu()
            return leaf.to(self._device, non_blocking=non_blocking)

        moved: T = map_leaves(move_leaf, data, path, _LEAVES)
        return moved

    def _move_object(self, leaf: Any, path: Path, non_blocking: bool, buffers: MovedBuffers) -> Any:
        if isinstance(leaf, torch.nn.Module):
            self._check_module(leaf, "module" if isinstance(path, str) else show(path))
            return move_module(leaf, self._device, self._replaced, buffers)
        if isinstance(leaf, PackedSequence):
            # Its batch sizes must stay on the host.
            parts = ("data", "sorted_indices", "unsorted_indices")
            return leaf._replace(**{name: self.move(getattr(leaf, name), non_blocking, path) for name in parts})
        if isinstance(leaf, _HasOwnTo):
            return self._call_own_to(leaf, path)
        if isinstance(leaf, torch.optim.Optimizer):
            self._move_state(leaf, "optimizer" if isinstance(path, str) else show(path))
        elif isinstance(leaf, DataLoader) and not self._to_cpu:
            warnings.warn(
                f"to() returns a DataLoader as it is, so its batches stay on the CPU and not on {self._name}. "
                "Write device.loader(loader), or call to() on each batch.",
                stacklevel=2,
            )
        return leaf

    def _call_own_to(self, leaf: Any, path: Path) -> Any:
        clone = independent_copy(leaf)  # Its `to` may work in place, and then may return nothing.
        if self._stored:
            with _CheckedCopies(self._device, lambda tensor: self.move(tensor, False, path)):
                moved = clone.to(self._device)
        else:
            moved = clone.to(self._device)
        return clone if moved is None else moved

    def _move_state(self, optimizer: torch.optim.Optimizer, root: str) -> None:
        moved = []
        for group in optimizer.param_groups:
            kept = () if group.get("fused") or group.get("capturable") else _HOST_STATE
            for state in filter(None, map(optimizer.state.get, group["params"])):
                values = {name: value for name, value in state.items() if name not in kept}
                moved.append((state, self.move(values, False, f"{root}.state[...]")))
        # Only after every check has passed, so that a refused optimizer is left as it was.
        for state, values in moved:
            state.update(values)

    def _check_module(self, module: torch.nn.Module, root: str) -> None:
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if tensor.dtype in self._stored and tensor.device != self._device:
                self._check(tensor, f"{root}.{name}")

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


class _CheckedCopies(TorchFunctionMode):
    """Range-checks the tensors that an object's own `to` copies to the device, and not those that it leaves behind."""

    def __init__(self, device: torch.device, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._device, self._move = device, move

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.Tensor.to, torch.tensor, torch.as_tensor, torch.asarray) and args:
            source, *options = args
            is_there = isinstance(source, torch.Tensor) and source.device.type == self._device.type
            if not is_there and any(map(self._is_target, (*options, *kwargs.values()))):
                on_host = {name: self._on_host(value) for name, value in kwargs.items()}
                return self._move(function(source, *map(self._on_host, options), **on_host))
        return function(*args, **kwargs)

    def _is_target(self, option: Any) -> bool:
        option = option.device if isinstance(option, torch.Tensor) else option
        return isinstance(option, (str, torch.device)) and torch.device(option).type == self._device.type

    def _on_host(self, option: Any) -> Any:
        if not self._is_target(option):
            return option
        return torch.empty(0, dtype=option.dtype, device="cpu") if isinstance(option, torch.Tensor) else "cpu"
