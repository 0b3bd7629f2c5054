"""Telling a data-parallel wrapper from the module inside it."""

from __future__ import annotations

from torch.nn import Module

from accelerators import ParallelModule


def is_replica(model: object) -> bool:
    """Also true of torch's own DDP, and of the wrapper of a plugin that was written before `ParallelModule`."""
    has_interface = hasattr(type(model), "no_sync") and isinstance(getattr(model, "module", None), Module)
    return isinstance(model, ParallelModule) or has_interface
