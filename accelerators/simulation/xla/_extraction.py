"""A graph-extraction run, in which graphs are stubs whose outputs are zero."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


def read_zeros() -> None:
    """Make every way of reading a device tensor on the host give zeros."""
    for name in ("item", "tolist", "__bool__", "__float__", "__index__", "__int__"):
        setattr(torch.Tensor, name, _from_zeros(getattr(torch.Tensor, name)))
    for name in ("cpu", "to"):
        setattr(torch.Tensor, name, _zeroed_on_arrival(getattr(torch.Tensor, name)))


def _from_zeros(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def method(self: torch.Tensor) -> Any:
        return read(torch.zeros(self.shape, dtype=self.dtype, device="cpu") if self.device.type == "xla" else self)

    return method


def _zeroed_on_arrival(move: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(move)
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        moved = move(self, *args, **kwargs)
        if self.device.type == "xla" and moved.is_cpu:
            moved.detach().zero_()
        return moved

    return method
