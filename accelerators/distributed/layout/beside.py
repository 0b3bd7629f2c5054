"""Refusing to step a parameter beside the model, such as a learned temperature, on a gradient that nobody averaged."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from accelerators._runtime.gradients import not_vouched_for, note_equal
from accelerators._runtime.state import live_group
from accelerators._utils.parameters import parameters_of
from accelerators.distributed.layout.copies import Copies, live_copies, ranks_of
from accelerators.distributed.layout.own_optimizers import check_own_optimizer
from accelerators.distributed.layout.shards import is_sharded
from accelerators.errors import CollectiveError
from accelerators.protocol import Group

STEPS = "_accelerators_steps"
"""The attribute that counts an optimizer's checked steps."""
_IS_SHARED = "_accelerators_is_shared"


class _Sorted(NamedTuple):
    """An optimizer's parameters. They are sorted again when their number changes."""

    number: int
    models: list[weakref.ref[Copies]]
    """Those on all ranks that have some of them."""
    beside: list[int]
    """The positions of those that are in no model."""


_sorted: weakref.WeakKeyDictionary[Optimizer, _Sorted] = weakref.WeakKeyDictionary()


def check_parameters_beside_a_model(optimizer: Optimizer) -> None:
    """One that starts equal on all ranks must stay so. Any other is taken for this rank's own."""
    if (group := live_group()) is None or group.world_size == 1:
        return
    parameters = parameters_of(optimizer)
    if (found := _sorted.get(optimizer)) is None or found.number != len(parameters):
        found = _sorted[optimizer] = _sort(parameters, group)
    beside = [parameters[position] for position in found.beside]
    is_own = len(beside) == len(parameters)
    if is_own:
        models = [copies for copies in live_copies() if copies.ranks == ranks_of(group)]
    else:
        models = [copies for reference in found.models if (copies := reference())]
    if not beside or not models or any(copies.keeps_gradients_local() for copies in models):
        return
    if is_own:
        model_steps = sum(vars(other)[STEPS] for other, its in _sorted.items() if its.models)
        check_own_optimizer(optimizer, group, step=vars(optimizer)[STEPS] + 1, model_steps=model_steps)
    else:
        _require_equal_gradients(beside, group)


def _require_equal_gradients(beside: list[Tensor], group: Group) -> None:
    # The verdict stays on the parameter, since an optimizer inside this one may hold it on one rank alone.
    if new := [each for each in beside if _IS_SHARED not in vars(each)]:
        for parameter, is_equal in zip(new, _are_equal(new, group), strict=True):
            vars(parameter)[_IS_SHARED] = is_equal
    shared = [each for each in beside if vars(each)[_IS_SHARED]]
    if not not_vouched_for(shared, ()):
        return
    for parameter, is_equal in zip(shared, _are_equal([each.grad for each in shared], group), strict=True):
        if not is_equal:
            raise CollectiveError(
                f"The optimizer has a parameter of shape {list(parameter.shape)} outside the wrapped model. Nobody "
                "averages its gradient, so this step would give each rank another value. Make it part of the module "
                "that you wrap, or train with loader.accumulate(), which averages it. If each rank should have its "
                "own value, initialize it differently on each rank."
            )
    note_equal(shared)


def _sort(parameters: list[Tensor], group: Group) -> _Sorted:
    holders = {id(each): copies for copies in live_copies() for each in copies.module.parameters()}
    models = {holders[id(each)] for each in parameters if id(each) in holders}
    return _Sorted(
        len(parameters),
        [weakref.ref(copies) for copies in models if copies.ranks == ranks_of(group)],
        [position for position, each in enumerate(parameters) if id(each) not in holders and not is_sharded(each)],
    )


def _are_equal(tensors: Sequence[Tensor | None], group: Group) -> list[bool]:
    from accelerators.distributed.layout.pieces import digest

    group.device.mark_step()  # On a lazy device, each tensor that is read would compile a graph.
    reports = group.all_gather_object([None if each is None else digest(each) for each in tensors])
    return [len({tuple(report[i : i + 1]) for report in reports}) == 1 for i in range(len(tensors))]
