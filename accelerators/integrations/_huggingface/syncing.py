"""The two ways in which a script changes when replicas average their gradients."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch.distributed.algorithms.join import Join, Joinable

from accelerators import ArgumentError, is_sharded
from accelerators.integrations._huggingface.state import current_group
from accelerators.integrations._replicas import is_replica

_triggered: dict[torch.nn.Module, bool] = {}
"""The models inside `trigger_sync_in_backward`, each with whether its gradients have been averaged there."""
_joins: list[Join] = []


@contextmanager
def trigger_sync_in_backward(model: Any) -> Iterator[None]:
    if isinstance(model, torch.nn.parallel.DistributedDataParallel) or not is_replica(model) or is_sharded(model):
        with Accelerator.trigger_sync_in_backward(model):
            yield
        return
    # Accelerate reaches into DDP's reducer, which this wrapper lacks.
    _triggered[model] = False
    try:
        yield
        if not _triggered[model]:  # The block called loss.backward() itself.
            _average(model)
    finally:
        del _triggered[model]


def average_triggered() -> None:
    for model in _triggered:
        _average(model)
        _triggered[model] = True


@torch.no_grad()
def _average(model: torch.nn.Module) -> None:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    for gradient, mean in zip(gradients, current_group().all_reduce(gradients, "mean"), strict=True):
        gradient.copy_(mean)


@contextmanager
def join_uneven_inputs(
    joinables: Sequence[Any], loaders: Sequence[Any], even_batches: bool | None, default: bool
) -> Iterator[None]:
    uneven = not (default if even_batches is None else even_batches)
    if uneven and (others := [each for each in joinables if not isinstance(each, Joinable)]):
        raise ArgumentError(
            f"Only DistributedDataParallel can stand in for a rank that has run out of batches, and this is a "
            f"{type(others[0]).__name__} on {current_group().device.name}, so the others would wait. "
            "Keep even_batches=True, or give the loader drop_last=True."
        )
    with ExitStack() as stack:
        if even_batches is not None:
            _override_even_batches(loaders, even_batches, stack)
        if uneven:
            _joins.append(Join(list(joinables)))
            stack.callback(_joins.pop)
            stack.enter_context(_joins[-1])
        yield


def is_joining() -> bool:
    """Whether some ranks may have left the loop, so that the rest cannot call a collective."""
    return bool(_joins)


def _override_even_batches(loaders: Sequence[Any], value: bool, stack: ExitStack) -> None:
    samplers = [
        next((each for each in (loader.batch_sampler, loader.sampler) if hasattr(each, "even_batches")), None)
        for loader in loaders
    ]
    if None in samplers:
        warnings.warn(
            "Overriding even_batches is only supported for map-style datasets that are not dispatched. "
            "The other loaders stay as they are.",
            stacklevel=5,
        )
    for sampler in samplers:
        if sampler is not None:
            stack.callback(setattr, sampler, "even_batches", sampler.even_batches)
            sampler.even_batches = value
