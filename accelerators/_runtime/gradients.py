"""A mark on each gradient: this rank has added to it, the ranks have made it equal, or a step has used this version."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable
from typing import Any

import torch

import accelerators._compat.checkpoint  # noqa: F401

_USED_AT = "_accelerators_used_at"
_EQUAL, _LOCAL = -1, -2
_watched: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def note_local(gradient: torch.Tensor) -> None:
    setattr(gradient, _USED_AT, _LOCAL)


def note_equal(parameters: Iterable[torch.Tensor]) -> None:
    """Call this once their gradients have been averaged or compared."""
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            setattr(gradient, _USED_AT, _EQUAL)


def note_used(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Call this after a step, so that a checkpoint leaves these gradients out. It can be an optimizer's hook."""
    if not torch.compiler.is_compiling():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    setattr(gradient, _USED_AT, _version(gradient))


def note_each_step(optimizer: torch.optim.Optimizer) -> None:
    """Call `note_used` after each of its steps from now on."""
    # A wrapper that skips Optimizer.__init__, as Accelerate's does, takes no hooks.
    if optimizer not in _watched and "param_groups" in vars(optimizer):
        _watched.add(optimizer)
        optimizer.register_step_post_hook(note_used)


def all_equal(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the ranks have made each of its gradients equal since the last step."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None and getattr(gradient, _USED_AT, None) != _EQUAL:
                return False
    return True


def not_vouched_for(parameters: Iterable[torch.Tensor], changed: Container[int]) -> list[torch.Tensor]:
    """Those whose id is in `changed`, or whose gradient was assigned, or written to since a step used it."""
    return [
        each
        for each in parameters
        if (gradient := each.grad) is not None
        and (id(each) in changed or (getattr(gradient, _USED_AT, None) != _EQUAL and is_waiting(gradient)))
    ]


def is_waiting(gradient: torch.Tensor | None) -> bool:
    """True unless a step is known to have used the gradient as it is now."""
    return gradient is not None and getattr(gradient, _USED_AT, None) != _version(gradient)


def _version(gradient: Any) -> int:
    if type(gradient) is torch.Tensor or not hasattr(gradient, "to_local"):
        return int(gradient._version)
    # An engine may add to a shard's local tensor, which has a counter of its own.
    with torch.no_grad():
        return int(gradient._version + gradient.to_local()._version)
