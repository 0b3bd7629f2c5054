"""The three raw collectives, on flat tensors, that everything else is built from."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from accelerators.dtypes import DTypePolicy

_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
_UNUSED_TAG = 2**30 + 1
# If gloo's own thread were the last to let go of a tensor while Python exits, it would abort the process.
_recent_work: deque[Any] = deque(maxlen=2)


class WireError(Exception):
    """The backend failed; its own error is the cause."""


class Wire:
    """torch.distributed's default group. Every operation may overwrite its argument."""

    def __init__(self, policy: DTypePolicy) -> None:
        self.policy = policy
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def reduce(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        self._run(self._reduce, flat, _OPS[op])
        return flat

    def gather(self, flat: torch.Tensor) -> torch.Tensor:
        """One row per rank."""
        rows = [torch.empty_like(flat) for _ in range(self.size)]
        self._run(self._gather, flat, rows)
        return torch.stack(rows)

    def broadcast(self, flat: torch.Tensor, src: int) -> torch.Tensor:
        self._run(self._broadcast, flat, src)
        return flat

    def _run(self, operation: Any, flat: torch.Tensor, argument: object) -> None:
        # Some backends refuse an empty tensor.
        if flat.numel():
            try:
                if work := operation(flat, argument):
                    _recent_work.append(work)
                    work.wait()
            except RuntimeError as error:
                raise WireError from error

    def _reduce(self, flat: torch.Tensor, op: Any) -> Any:
        return dist.all_reduce(flat, op, async_op=flat.is_cpu)

    def _gather(self, flat: torch.Tensor, rows: list[torch.Tensor]) -> Any:
        return dist.all_gather(rows, flat, async_op=flat.is_cpu)

    def _broadcast(self, flat: torch.Tensor, src: int) -> Any:
        return dist.broadcast(flat, src, async_op=flat.is_cpu)


class SideWire(Wire):
    """A gloo group beside the default one, built directly because vendors replace `dist.new_group`."""

    def __init__(self, store: dist.Store, timeout: timedelta) -> None:
        super().__init__(DTypePolicy())
        try:
            self.gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        except RuntimeError as error:
            raise WireError from error

    def _reduce(self, flat: torch.Tensor, op: Any) -> Any:
        return self.gloo.allreduce(flat, op)

    def _gather(self, flat: torch.Tensor, rows: list[torch.Tensor]) -> Any:
        return self.gloo.allgather([rows], [flat])

    def _broadcast(self, flat: torch.Tensor, src: int) -> Any:
        return self.gloo.broadcast(flat, src)


def sever(gloo: Any) -> None:
    """Close a gloo group's connections, so that ranks waiting on this one fail at once.

    gloo has no abort, but closes all its connections when a receive times out.
    """
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with suppress(RuntimeError):
                gloo.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
