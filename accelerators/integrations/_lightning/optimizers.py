"""Optimizers that were built before their module was sharded, as `Fabric.setup(model, optimizer)` has them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from accelerators import ArgumentError

from . import whole_state


class Successors:
    """The parameter that took each one's place. It keeps neither alive, since the old ones are the whole model."""

    def __init__(self) -> None:
        self._new = WeakIdKeyDictionary()

    @contextmanager
    def recording(self, module: Module) -> Iterator[None]:
        before = dict(module.named_parameters())
        yield
        for name, old in before.items():
            if (new := module.get_parameter(name)) is not old:
                self._new[old] = weakref.ref(new)

    def repoint(self, optimizer: Optimizer) -> None:
        """Give it the new parameters, and this rank's share of the state that it has so far."""
        if not any(each in self._new for group in optimizer.param_groups for each in group["params"]):
            return
        state = optimizer.state_dict()
        if any(getattr(value, "is_meta", False) for each in state["state"].values() for value in each.values()):
            raise ArgumentError(
                f"This {type(optimizer).__name__} made its state on meta, where it has no values. Call "
                "fabric.setup_module(model) first, then build the optimizer and pass it to fabric.setup_optimizers."
            )
        for group in optimizer.param_groups:
            group["params"][:] = [self._new[each]() if each in self._new else each for each in group["params"]]
        if state["state"]:
            whole_state.load_optimizer(optimizer, state)
