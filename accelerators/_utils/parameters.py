"""Hooking parameters that may be frozen."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def thawed(parameter: torch.Tensor) -> Iterator[None]:
    """torch takes a hook only from a parameter that trains, but keeps it while that is frozen."""
    trains = parameter.requires_grad
    parameter.requires_grad_()
    try:
        yield
    finally:
        parameter.requires_grad_(trains)
