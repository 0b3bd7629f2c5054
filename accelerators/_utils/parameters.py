"""Listing an optimizer's parameters, and hooking those that may be frozen."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def thawed(parameter: torch.Tensor) -> Iterator[None]:
    """torch takes a hook only from a parameter that trains, but keeps it while that is frozen."""
    trains = parameter.requires_grad
    parameter.requires_grad_()
    try:
        yield
    finally:
        parameter.requires_grad_(trains)
