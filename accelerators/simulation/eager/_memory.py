"""Device memory: host memory under another device's name.

A device tensor is an ordinary `torch.Tensor` whose storage points at CPU memory. So parameters, views, `.data`,
autograd and inference mode are torch's own, and a CPU tensor over the same bytes is all that a kernel needs.
"""

from __future__ import annotations

import torch

from accelerators.simulation.eager import _internals

CPU = torch.device("cpu")


class Usage:
    """Bytes held by live device tensors."""

    used = 0
    peak = 0


class _Allocation:
    """Keeps host memory alive, and counted, for as long as the device storage that points at it."""

    __slots__ = ("_size", "_storage", "_usage")

    def __init__(self, storage: torch.UntypedStorage, usage: Usage) -> None:
        self._storage, self._size, self._usage = storage, storage.nbytes(), usage
        usage.used += self._size
        usage.peak = max(usage.peak, usage.used)

    def __del__(self) -> None:
        self._usage.used -= self._size


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over a device tensor's bytes. It does not keep them alive, and cannot grow."""
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    storage = _internals.storage_at(tensor.untyped_storage(), CPU)
    host.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    _internals.copy_lazy_bits(tensor, host)
    return host


def on_device(host: torch.Tensor, device: torch.device, usage: Usage) -> torch.Tensor:
    """A device tensor that takes over a CPU tensor's bytes."""
    tensor = _internals.blank_tensor(device, host.dtype)
    take_over(tensor, host, usage)
    return tensor


def take_over(tensor: torch.Tensor, host: torch.Tensor, usage: Usage) -> None:
    """Point a device tensor at a CPU tensor's bytes."""
    if not host.untyped_storage().resizable():  # Borrowed from another device tensor, which may die first.
        host = host.clone()
    storage = _internals.storage_at(host.untyped_storage(), tensor.device)
    vars(storage)["allocation"] = _Allocation(host.untyped_storage(), usage)
    _internals.set_storage(tensor, storage, host.storage_offset(), host.shape, host.stride())
    _internals.copy_lazy_bits(host, tensor)


def resize(storage: torch.UntypedStorage, size: int, usage: Usage) -> None:
    """Give a device storage other bytes, under all the tensors that view it. It keeps as much as fits."""
    host = torch.UntypedStorage(size, device=CPU)
    if kept := min(size, storage.nbytes()):
        host[:kept].copy_(_internals.storage_at(storage, CPU)[:kept])
    _internals.point_at(storage, host)
    vars(storage)["allocation"] = _Allocation(host, usage)
