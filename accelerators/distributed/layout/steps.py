"""Having the wrappers check each optimizer step, whether the program calls `Device.step` or the optimizer itself."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accelerators._ops.step import scaled_step
from accelerators._runtime.gradients import all_equal, note_each_step, note_used
from accelerators.distributed.layout.beside import STEPS, check_parameters_beside_a_model
from accelerators.distributed.layout.copies import live_copies
from accelerators.distributed.layout.kernels import check_kernels

T = TypeVar("T")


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


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _thread.in_device_step:
        return None
    if live_copies():
        note_each_step(optimizer)
    positional = len(args) > 1 and callable(args[1])
    closure = _check(optimizer, args[1] if positional else kwargs.get("closure"), direct=True)
    if closure is None:
        return None
    return ((args[0], closure, *args[2:]), kwargs) if positional else (args, kwargs | {"closure": closure})


def _check(optimizer: Optimizer, closure: Callable[[], T] | None, *, direct: bool) -> Callable[[], T] | None:
    """Check the gradients now, or else after each call of the closure that is returned."""
    if closure is not None:
        return functools.partial(_check_after, closure, optimizer, direct)
    # Every rank takes part at the first step, even one that has no gradient to doubt.
    if STEPS not in vars(optimizer) or not all_equal(optimizer):
        check_kernels(optimizer)
        vars(optimizer).setdefault(STEPS, 0)
        for copies in live_copies():
            if direct and copies.keeps_gradients_local():
                copies.has_stepped_apart = True
            else:
                copies.check_step(optimizer)
        check_parameters_beside_a_model(optimizer)
    vars(optimizer)[STEPS] += 1
    return None


def _check_after(closure: Callable[[], T], optimizer: Optimizer, direct: bool) -> T:
    result = closure()
    _check(optimizer, None, direct=direct)
    return result
