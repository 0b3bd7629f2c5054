"""The parameters for which a reducer of torch's DDP was built, and whether they are still the ones that train."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Module, Parameter

from accelerators._compat.ddp import will_run
from accelerators._utils.parameters import thawed

_trains = operator.attrgetter("requires_grad")


class Reduced:
    def __init__(self, module: Module, parameters: Iterable[Parameter]) -> None:
        parameters = list(parameters)
        self.parameters = list(filter(_trains, parameters))
        self.left_out = [each for each in parameters if not each.requires_grad]
        """Those that were frozen then, or have been added since."""
        self._keys = set(map(_key, self.parameters))
        self._strides = [each.stride() for each in self.parameters]
        self._has_sparse = any(getattr(each, "sparse", False) is True for each in module.modules())
        with torch.enable_grad():
            self._nodes = [get_gradient_edge(each).node for each in self.parameters]

    def lacks_one_that_trains(self) -> bool:
        return any(map(_trains, self.left_out))

    def all_get_dense_gradients(self) -> bool:
        """Whether the running backward pass reaches these and no others, and they are as they were."""
        return (
            all(map(will_run, self._nodes))  # A cast or a move gives a parameter another node.
            and all(map(_trains, self.parameters))
            and not any(map(_trains, self.left_out))
            and list(map(Tensor.stride, self.parameters)) == self._strides
            and not self._has_sparse
        )

    def differ_from(self, parameters: Iterable[Parameter], *, may_be_unused: bool) -> bool:
        """Whether the reducer must be built again for those of these that train."""
        keys = set(map(_key, filter(_trains, parameters)))
        # Frozen parameters can stay where the reducer copes with unused ones, or gets no gradient at all.
        fit = keys == self._keys or (keys <= self._keys and (may_be_unused or not keys))
        return not fit or self._lost_their_hooks()

    def _lost_their_hooks(self) -> bool:
        """A cast and a cast back leave a parameter as it was, but for the node on which the reducer has its hook."""
        with torch.enable_grad():
            pairs = zip(self.parameters, self._nodes, strict=True)
            return any(each.requires_grad and get_gradient_edge(each).node is not node for each, node in pairs)


def views_of_used(parameters: Iterable[Parameter]) -> list[Tensor]:
    """Outputs from which the reducer reaches exactly those of the parameters that the running backward pass does."""
    views: list[Any] = []
    with torch.enable_grad():
        for each in parameters:
            with thawed(each):  # The pass reaches one that was frozen after the forward pass.
                views.append(each.view_as(each))
    return [view for view in views if will_run(view.grad_fn.next_functions[0][0])]


def _key(parameter: Parameter) -> tuple[object, ...]:
    """After a cast, a move or a change of memory format the reducer cannot serve it, so it counts as another one."""
    return id(parameter), parameter.dtype, parameter.device, parameter.stride()
