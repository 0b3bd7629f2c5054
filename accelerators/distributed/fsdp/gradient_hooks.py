"""Carrying a program's gradient hooks over to the parameters that `shard` makes, where they see the ranks' mean."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from accelerators._utils.parameters import thawed
from accelerators.errors import ArgumentError

_Hooks = Mapping[int, Callable[[Tensor], Any]]


class ParameterHooks(NamedTuple):
    """The old parameter's own dicts, so that a hook's handle can still remove it."""

    on_gradient: _Hooks | None
    after_accumulating: _Hooks | None


def take_hooks(module: nn.Module) -> dict[str, ParameterHooks]:
    """The hooks of each parameter that has any. Refuses one that would go on reading a replaced parameter."""
    names, found = {id(each): name for name, each in module.named_parameters()}, {}
    for name, parameter in module.named_parameters():
        hooks = ParameterHooks(parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
        for hook in (hook for kind in hooks for hook in _programs(kind)):
            if held := next((names[id(each)] for each in _bound_values(hook) if id(each) in names), None):
                raise ArgumentError(
                    f"A gradient hook on {name} holds the parameter {held}, which shard() replaces, so it would read "
                    "old values. Register the hook after shard()."
                )
            found[name] = hooks
    return found


def put_hooks(module: nn.Module, hooks: Mapping[str, ParameterHooks]) -> None:
    for name, (on_gradient, after_accumulating) in hooks.items():
        parameter: Any = module.get_parameter(name)
        with thawed(parameter):
            parameter.register_hook(functools.partial(_run, on_gradient))
            parameter.register_post_accumulate_grad_hook(functools.partial(_notify, after_accumulating))


def _run(hooks: _Hooks | None, gradient: Tensor) -> Tensor:
    for hook in _programs(hooks):
        if (changed := hook(gradient)) is not None:
            gradient = changed
    return gradient


def _notify(hooks: _Hooks | None, parameter: Tensor) -> None:
    for hook in _programs(hooks):
        hook(parameter)


def _programs(hooks: _Hooks | None) -> list[Callable[[Tensor], Any]]:
    """Without those of this library's wrappers, which belong to the old parameter."""
    owners = [(hook, getattr(getattr(hook, "func", hook), "__module__", "")) for hook in (hooks or {}).values()]
    return [hook for hook, owner in owners if not str(owner).startswith("accelerators.")]


def _bound_values(hook: Any) -> Iterator[object]:
    if isinstance(hook, functools.partial):
        yield from (*hook.args, *hook.keywords.values())
    elif inspect.isfunction(hook):
        yield from (*map(hook.__globals__.get, hook.__code__.co_names), *(hook.__defaults__ or ()))
        for cell in hook.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
