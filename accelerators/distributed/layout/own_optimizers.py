"""Refusing an optimizer beside the model's, such as that of a learned temperature, whose gradients nobody averages.

It may run on one rank alone, so no rank can wait for another. At its 2nd, 4th, 8th step and so on, the first rank
leaves a checksum of its gradients in the job's store. The ranks that started from the same values compare theirs.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from accelerators._compat.ddp import default_store
from accelerators._utils.parameters import parameters_of
from accelerators.errors import CollectiveError
from accelerators.protocol import Group


@dataclass
class _Start:
    checksum: str
    model_steps: int
    key: str | None = None


_starts: weakref.WeakKeyDictionary[Optimizer, _Start] = weakref.WeakKeyDictionary()
_started_from: Counter[str] = Counter()


def check_own_optimizer(optimizer: Optimizer, group: Group, *, step: int, model_steps: int) -> None:
    """`step` counts this optimizer's steps from 1, and `model_steps` those of the wrapped models' optimizers."""
    parameters = parameters_of(optimizer)
    if (start := _starts.get(optimizer)) is None:
        start = _starts[optimizer] = _Start(_checksum(parameters, group), model_steps)
    # One that lasts for a single batch, as in a search for adversarial inputs, is meant to differ between the ranks.
    if model_steps <= start.model_steps or step.bit_count() != 1:
        return
    if start.key is None:
        _started_from[start.checksum] += 1  # Two optimizers of one rank may start from the same values.
        start.key = f"accelerators/own_optimizers/{start.checksum}/{_started_from[start.checksum]}"
    own = _checksum((each.grad for each in parameters), group)
    if default_store().compare_set(f"{start.key}/{step}", "", own).decode() != own:
        raise CollectiveError(
            f"This {type(optimizer).__name__} has only parameters outside the wrapped model, first one of shape "
            f"{list(parameters[0].shape)}. They started equal on the ranks, but nobody averages their gradients, so "
            "they drift apart. Make them part of a module that you wrap, or train with loader.accumulate(), which "
            "averages them. If each rank should have its own values, initialize them differently on each rank."
        )


def _checksum(tensors: Iterable[Tensor | None], group: Group) -> str:
    from accelerators.distributed.layout.pieces import digest

    group.device.mark_step()  # On a lazy device, each tensor that is read would compile a graph.
    return str(hash(tuple(-1 if each is None else digest(each) for each in tensors)))
