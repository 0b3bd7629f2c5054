"""Trainium1 has no 64-bit types, so their extra bits are lost on the way to the device and back.

The compiler computes int64 in 32 bits ("Data types"), and on Neuron torch_xla stores float64 as float32
(torch_xla/csrc/dtype.cpp). Its CPU runtime does neither.
XLA_USE_32BIT_LONG would not do: with it, torch_xla 2.9 cannot lower any cast from or to int64.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def narrow(torch_xla: ModuleType) -> None:
    from torch import Tensor

    for name in ("cpu", "to"):
        setattr(Tensor, name, _narrowing_move(getattr(Tensor, name)))
    for name in ("item", "tolist", "__float__", "__index__", "__int__"):
        setattr(Tensor, name, _read_through_host(getattr(Tensor, name)))


def _narrowing_move(move: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(move)
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        moved = move(self, *args, **kwargs)
        if _is_wide(self) and moved.dtype == self.dtype:
            if self.is_cpu and moved.device.type == "xla":
                return move(_narrowed(self), *args, **kwargs)
            if self.device.type == "xla" and moved.is_cpu:
                return _narrowed(moved)
        return moved

    return method


def _read_through_host(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def method(self: torch.Tensor) -> Any:
        return read(self.cpu() if self.device.type == "xla" and _is_wide(self) else self)

    return method


def _is_wide(tensor: torch.Tensor) -> bool:
    return str(tensor.dtype) in ("torch.int64", "torch.float64")


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float().double() if tensor.is_floating_point() else tensor.int().long()
