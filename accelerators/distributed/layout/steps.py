"""Having the wrappers check each optimizer step, whether the program calls `Device.step` or the optimizer itself."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from accelerators._ops.step import scaled_step
from accelerators._runtime.gradients import note_used
from accelerators._runtime.state import live_group
from accelerators.distributed.layout.copies import live_copies, ranks_of
from accelerators.distributed.layout.shards import is_sharded
from accelerators.errors import CollectiveError

T = TypeVar("T")
_CHECKED = "_accelerators_checked"


class _Thread(threading.local):
    in_device_step = False


_thread = _Thread()


def checked_step(
    optimizer: Optimizer, closure: Callable[[], Any] | None, scaler: torch.amp.GradScaler | None, zero_grad: bool
) -> Any:
    """`Device.step`, but for its mark."""
    closure = _check(optimizer, closure, direct=False)
    outer, _thread.in_device_step = _thread.in_device_step, True
    try:
        if scaler is None:
            result = optimizer.step() if closure is None else optimizer.step(closure=closure)
        else:
            # GradScaler takes no closure, since it must see the gradients before the update.
            result = closure() if closure else None
            scaled_step(scaler, optimizer)
    finally:
        _thread.in_device_step = outer
    torch.clear_autocast_cache()  # A surrounding torch.autocast would go on using its casts of the old weights.
    if zero_grad:
        optimizer.zero_grad()
    else:
        note_used(optimizer)
    return result


@functools.cache
def check_direct_steps() -> None:
    """Optimizers are built after their model is wrapped, so only a hook on all of them can see a direct step."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _thread.in_device_step:
        return None
    positional = len(args) > 1 and callable(args[1])
    closure = _check(optimizer, args[1] if positional else kwargs.get("closure"), direct=True)
    if closure is None:
        return None
    return ((args[0], closure, *args[2:]), kwargs) if positional else (args, kwargs | {"closure": closure})


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and not _thread.in_device_step and live_copies():
        note_used(optimizer)


def _check(optimizer: Optimizer, closure: Callable[[], T] | None, *, direct: bool) -> Callable[[], T] | None:
    """Check the gradients now, or else after each call of the closure that is returned."""
    if closure is not None:
        return functools.partial(_check_after, closure, optimizer, direct)
    for copies in live_copies():
        if not (direct and copies.keeps_gradients_local()):  # That is how local SGD steps.
            copies.check_step(optimizer)
    if _CHECKED not in vars(optimizer):
        vars(optimizer)[_CHECKED] = True
        _check_parameters_beside_a_model(optimizer)
    return None


def _check_parameters_beside_a_model(optimizer: Optimizer) -> None:
    """Refuse one, such as a learned temperature, that is equal on all ranks but has another gradient on each."""
    parameters, group = [each for own in optimizer.param_groups for each in own["params"]], live_group()
    if group is None or group.world_size == 1 or any(copies.keeps_gradients_local() for copies in live_copies()):
        return
    holders = {id(each): copies.ranks for copies in live_copies() for each in copies.module.parameters()}
    beside = [each for each in parameters if id(each) not in holders and _CHECKED not in vars(each)]
    beside = [each for each in beside if each.grad is not None and not is_sharded(each)]
    if not beside or ranks_of(group) not in {holders.get(id(each)) for each in parameters}:
        return
    from accelerators.distributed.layout.pieces import digest

    group.device.mark_step()  # On a lazy device, each tensor that is read would compile a graph.
    reports = group.all_gather_object([(digest(each), digest(cast(torch.Tensor, each.grad))) for each in beside])
    for parameter, *found in zip(beside, *reports, strict=False):
        if len({value for value, _ in found}) == 1 < len({gradient for _, gradient in found}):
            del vars(optimizer)[_CHECKED]
            raise CollectiveError(
                f"The optimizer has a parameter of shape {list(parameter.shape)} outside the wrapped model. Nobody "
                "averages its gradient, so this step would give each rank another value. Make it part of the module "
                "that you wrap, or train with loader.accumulate(), which averages it."
            )
    for parameter in beside:  # An optimizer inside this one may hold it on one rank alone.
        vars(parameter)[_CHECKED] = True


def _check_after(closure: Callable[[], T], optimizer: Optimizer, direct: bool) -> T:
    result = closure()
    _check(optimizer, None, direct=direct)
    return result
