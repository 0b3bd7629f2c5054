"""What the ranks of a sharded model settle at the end of each backward pass.

Collectives are paired by their order alone, so ranks that ran different blocks of one size would mix up their
parameters with no error. The hosts therefore compare a hash of what they did. They also find out which parameters only
some ranks used, as with experts, and average the gradients of the parameters that every rank holds whole.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accelerators._compat import fsdp as private
from accelerators._utils.messages import list_names
from accelerators._utils.parameters import thawed
from accelerators.errors import CollectiveError

_ADOPTED = "_accelerators_adopted"


class Agreement:
    """`group` is a `TorchGroup`, or None in a world of one."""

    def __init__(
        self, group: Any, average: Callable[[Tensor], Tensor], release: Callable[[], None], *, one_graph: bool
    ) -> None:
        self._group, self._average, self._release, self._one_graph = group, average, release, one_graph
        self._order = 0
        self._queued: Callable[[], object] = lambda: None
        self._whole: list[tuple[str, Tensor]] = []
        self._used_whole: set[int] = set()
        self._reduced: list[tuple[str, Tensor, Tensor | None]] = []
        self._buffers: dict[int, Tensor] = {}

    def note(self, operation: str, names: Iterable[str]) -> None:
        """Record a collective on these parameters."""
        self._order = zlib.crc32(" ".join((operation, *names)).encode(), self._order)

    def note_gradient(self, name: str, shard: Tensor, unused: Tensor | None) -> None:
        """`unused` is the mean gradient of a shard that this rank did not use. It counts if another rank did."""
        self._reduced.append((name, shard, unused))

    def adopt(self, name: str, parameter: nn.Parameter) -> None:
        """Keep a whole parameter equal on the ranks: a scalar, say, or a head that was added after `shard`."""
        if self._group is None or _ADOPTED in vars(parameter):
            return
        vars(parameter)[_ADOPTED] = True
        self._take_rank_zeros([parameter])
        if parameter.numel() and (parameter.is_floating_point() or parameter.is_complex()):
            with thawed(parameter):
                parameter.register_post_accumulate_grad_hook(partial(self._use, len(self._whole)))
            self._whole.append((name, parameter))

    def note_buffers(self, buffers: Iterable[Tensor]) -> None:
        if self._group is not None:
            self._buffers.update({id(buffer): buffer for buffer in buffers})

    def equalize_buffers(self) -> None:
        buffers, self._buffers = list(self._buffers.values()), {}
        if buffers:
            self._take_rank_zeros(buffers)

    def enter_backward(self) -> None:
        """Have the outermost backward pass that is under way end with the comparison."""
        # Only autograd holds the callback, so the reference is dead after a pass that raised.
        if self._queued() is None:
            callback = partial(self._finish)
            self._queued, self._reduced, self._used_whole = weakref.ref(callback), [], set()
            private.call_after_backward(callback)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _use(self, index: int, _: Tensor) -> None:
        self.enter_backward()
        self._used_whole.add(index)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _finish(self) -> None:
        reduced, order = self._reduced, self._order
        self._queued, self._reduced, self._order = lambda: None, [], 0
        self._release()
        if self._group is None:
            return
        names = [name for name, _, _ in reduced] + [name for name, _ in self._whole]
        own = [unused is None for *_, unused in reduced] + [i in self._used_whole for i in range(len(self._whole))]
        used = self._used_by_any(order, names, own)
        for (_, shard, unused), counts in zip(reduced, used, strict=False):
            if counts and unused is not None:
                shard.grad = unused if shard.grad is None else shard.grad.add_(unused)
        # What earlier passes left in these is the same on every rank, so averaging it again changes nothing.
        for (_, parameter), counts in zip(self._whole, used[len(reduced) :], strict=True):
            if counts:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                parameter.grad = self._average(gradient)
        self.equalize_buffers()

    def _used_by_any(self, order: int, names: list[str], own: list[bool]) -> list[bool]:
        same_order, same_use = self._all_equal([hash((order, len(own))) % 2**62, zlib.crc32(bytes(own))])
        if not same_order:
            raise CollectiveError(
                "The ranks ran different blocks of a sharded model, or only some of them read a weight, so parameters "
                "and gradients were mixed up. Every rank must run the same blocks in the same order. Where the choice "
                "depends on the data, as with experts, pass blocks= that enclose it."
            )
        if same_use:
            return own
        same = self._all_equal([*own])
        if self._one_graph:
            raise CollectiveError(
                f"Only some ranks used {list_names(name for name, alike in zip(names, same, strict=True) if not alike)}"
                ", but on this device every rank must run the same operations. Replace a branch on the rank, the data "
                "or a random number by a mask."
            )
        return [mine or not alike for mine, alike in zip(own, same, strict=True)]

    def _all_equal(self, values: list[int]) -> list[bool]:
        # With each value's negative beside it, one maximum also gives the minimum.
        most = self._group.maximum("backward() of a sharded model", [*values, *(-value for value in values)])
        return [high == -low for high, low in zip(most, most[len(values) :], strict=False)]

    @torch.no_grad()
    def _take_rank_zeros(self, tensors: list[Tensor]) -> None:
        # Batch norm saves its statistics for a backward pass that does not read them.
        with private.preserve_version(tuple(tensors)):
            for tensor, value in zip(tensors, self._group.broadcast(tensors), strict=True):
                tensor.copy_(value)
