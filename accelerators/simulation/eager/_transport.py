"""Carrying device tensors between ranks as bytes, so that gloo's own limits on dtypes do not show."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from accelerators.simulation.eager._memory import CPU

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


class GlooTransport:
    """One group's gloo connection. Results are flat CPU tensors."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._size = size

    def gather(self, tensor: torch.Tensor, counts: Sequence[int] | None = None) -> list[torch.Tensor]:
        """Every rank's tensor. They must have those numbers of elements; by default, as many as this one."""
        parts = self.exchange([tensor] * self._size)
        found, expected = [part.numel() for part in parts], list(counts or [tensor.numel()] * self._size)
        if found != expected:
            raise RuntimeError(f"The ranks passed tensors of {found} elements to a collective that expects {expected}")
        return parts

    def exchange(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Send one tensor to each rank, and receive one from each."""
        parts = [_as_bytes(tensor) for tensor in tensors]
        # gloo aborts the process when sizes disagree, so they travel first.
        sent = torch.tensor([part.numel() for part in parts], device=CPU)
        expected = torch.empty_like(sent)
        self._gloo.alltoall_base(expected, sent, [], []).wait()
        received = torch.empty(int(expected.sum()), dtype=torch.uint8, device=CPU)
        self._gloo.alltoall_base(received, torch.cat(parts), expected.tolist(), sent.tolist()).wait()
        return [part.view(tensors[0].dtype) for part in received.split(expected.tolist())]

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Any:
        return self._gloo.send([_as_bytes(tensor)], peer, tag)

    def receive(self, like: torch.Tensor, peer: int, tag: int) -> torch.Tensor:
        received = _as_bytes(like)
        self._gloo.recv([received], peer, tag).wait()
        return received.view(like.dtype)

    def barrier(self) -> None:
        self._gloo.barrier().wait()


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    host = torch.empty(tensor.numel(), dtype=tensor.dtype, device=CPU)
    host.view(tensor.shape).copy_(tensor.detach())
    return host.view(torch.uint8)
