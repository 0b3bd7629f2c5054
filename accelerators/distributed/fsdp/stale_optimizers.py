"""Refusing an optimizer, a loss or a freeze that uses the parameters which `shard` replaced, since it would do nothing.

An optimizer is refused only at its first use, because a framework may point it at the new parameters before that.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from accelerators.errors import ArgumentError

_ATTRIBUTE = "_accelerators_replaced_as"


def mark_replaced(parameters: Mapping[str, torch.nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        if _ATTRIBUTE not in vars(parameter):
            parameter.__class__ = _guarded(parameter.__class__)
            if parameter.requires_grad:
                parameter.register_hook(functools.partial(_refuse, name))
        setattr(parameter, _ATTRIBUTE, name)


def _refuse(name: str, *_: object) -> None:
    raise ArgumentError(
        f"The program uses a reference to {name} from before shard(), which replaced that parameter, so this has no "
        "effect on the model. Take the parameters from the model afterwards."
    )


def own_attributes(parameter: torch.nn.Parameter) -> dict[str, Any]:
    """What its replacement inherits. It is marked already if another module that shares it has been sharded."""
    return {name: value for name, value in vars(parameter).items() if name != _ATTRIBUTE}


@functools.cache
def _guarded(kind: Any) -> Any:
    """Every optimizer reads `.grad`, so a subclass that raises there needs no hook on the process's optimizers."""

    def grad(parameter: torch.Tensor) -> Any:
        if name := vars(parameter).get(_ATTRIBUTE):  # A deep copy has the class, but not the mark.
            raise ArgumentError(
                f"This optimizer was built before shard(), which replaced the parameter {name}, so it would train "
                "nothing. Build it afterwards, from model.parameters()."
            )
        return kind.grad.__get__(parameter)

    def freeze(parameter: torch.Tensor, requires_grad: bool = True) -> Any:
        if name := vars(parameter).get(_ATTRIBUTE):
            _refuse(name)
        kind.requires_grad.__set__(parameter, requires_grad)
        return parameter

    members = {"grad": property(grad, kind.grad.__set__), "requires_grad": property(kind.requires_grad.__get__, freeze)}
    return type(kind.__name__, (kind,), members | {"requires_grad_": freeze})
