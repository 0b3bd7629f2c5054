"""Adapting a plugin's overrides that were written before a method gained an argument."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
Method = Callable[..., Any]


def as_positional(
    function: Callable[..., T], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Callable[..., T], tuple[Any, ...]]:
    """The same call with positional arguments only.

    Unlike `functools.partial`, this leaves every tensor among the arguments, where activation checkpointing looks.
    """
    if not kwargs:
        return function, args
    count, names = len(args), tuple(kwargs)

    def call(*values: Any) -> T:
        return function(*values[:count], **{name: values[count + index] for index, name in enumerate(names)})

    return call, (*args, *kwargs.values())


def adapt_overrides(cls: Any) -> None:
    """Make a device class take today's arguments, without passing one to an override that does not know it."""
    for name, adapt in (("recompute", _accepting_keywords), ("step", _accepting_zero_grad)):
        method = getattr(cls, name)
        if (adapted := adapt(method)) is not method:
            setattr(cls, name, adapted)


def _accepting_keywords(recompute: Method) -> Method:
    """Let `recompute(function, *args)` be called with keywords for the function, which it receives as positionals."""
    if any(each.kind is each.VAR_KEYWORD for each in inspect.signature(recompute).parameters.values()):
        return recompute

    @functools.wraps(recompute)
    def adapted(self: Any, function: Method, *args: Any, **kwargs: Any) -> Any:
        function, args = as_positional(function, args, kwargs)
        return recompute(self, function, *args)

    return adapted


def _accepting_zero_grad(step: Method) -> Method:
    """Let a `step` that has no `zero_grad` be called with it. The gradients are then cleared after it returns."""
    if "zero_grad" in inspect.signature(step).parameters:
        return step

    @functools.wraps(step)
    def adapted(self: Any, optimizer: Any, *args: Any, zero_grad: bool = False, **kwargs: Any) -> Any:
        result = step(self, optimizer, *args, **kwargs)
        if zero_grad:
            optimizer.zero_grad()
        return result

    return adapted
