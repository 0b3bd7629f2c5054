"""Among which ranks a tensor is known to be one tensor.

A tensor on this rank is one of three kinds:

- A copy. A wrapper keeps it equal on some ranks, and says so with a `Copies`.
- A piece of a whole, as a DTensor or an XLA shard. `boxes.layout_of` says which.
- Unknown. It is a copy if `pieces.digest` is the same on the ranks that hold it, and otherwise this rank's own.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable

import torch
import torch.distributed as dist

from accelerators.distributed.layout.dtensors import is_dtensor
from accelerators.distributed.layout.shards import row_shard
from accelerators.protocol import Group

JobRanks = tuple[int, ...]
"""Ranks of torch.distributed's default group, in ascending order."""

_live: weakref.WeakValueDictionary[int, Copies] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Copies:
    """Says, for as long as this object lives, that a module is one model on some ranks.

    Each of its tensors is either a piece or equal on all of them.
    """

    leaves_some_out = False
    """Whether the module has trainable parameters, on any of the ranks, that are not among `tensors()`."""
    has_stepped_apart = False
    """Whether an optimizer has stepped inside `no_sync()`, as in local SGD, after which the copies may differ."""

    def __init__(self, module: torch.nn.Module, ranks: JobRanks) -> None:
        self.module, self.ranks = module, ranks
        _live[next(_numbers)] = self

    def tensors(self) -> Iterable[torch.Tensor]:
        return itertools.chain(self.module.parameters(), self.module.buffers())

    def unsent_buffers(self) -> Iterable[torch.Tensor]:
        """Buffers that the user has told the wrapper not to keep equal. A whole state dict takes the first rank's."""
        return ()

    def settle(self) -> None:
        """Make equal what may differ in the middle of a step: gradients and buffers. All of `ranks` call this."""

    def keeps_gradients_local(self) -> bool:
        """Whether the program is inside `no_sync()`."""
        return False

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Raise if this optimizer's step would pull the copies apart."""


class Kinds:
    """What is known at this moment. Make one for each operation.

    Args:
        module: The bare module that most questions will be about. Other models are looked at only if need be.
    """

    def __init__(self, module: object = None) -> None:
        self._unread = sorted(live_copies(), key=lambda copies: copies.module is module)
        self._keepers: dict[int, Copies] = {}

    def keeper(self, tensor: torch.Tensor) -> Copies | None:
        while id(tensor) not in self._keepers and self._unread:
            copies = self._unread.pop()
            self._keepers = dict.fromkeys(map(id, copies.tensors()), copies) | self._keepers
        return self._keepers.get(id(tensor))

    def holders(self, tensor: torch.Tensor) -> JobRanks | None:
        """The ranks that hold a copy or a piece of this very tensor, or None if that is unknown.

        A gradient and an optimizer's state have the holders of their parameter.
        """
        if copies := self.keeper(tensor):
            return copies.ranks
        if is_dtensor(tensor):
            return tuple(sorted(tensor.device_mesh.mesh.flatten().tolist()))
        shard = row_shard(tensor)
        return ranks_of(shard.group) if shard else None


def live_copies() -> list[Copies]:
    """Oldest first, and so in the same order on every rank."""
    return [copies for reference in _live.valuerefs() if (copies := reference())]


def settle(tensors: Iterable[torch.Tensor]) -> None:
    """Have the wrappers of these parameters and buffers make their gradients and buffers equal. Every rank calls it."""
    wanted = {id(tensor): tensor for tensor in tensors}
    for copies in live_copies():
        if any(id(tensor) in wanted for tensor in copies.tensors()):
            copies.settle()


def ranks_of(group: Group | dist.ProcessGroup) -> JobRanks:
    process_group = group.process_group if isinstance(group, Group) else group
    return (0,) if process_group is None else tuple(sorted(dist.get_process_group_ranks(process_group)))
