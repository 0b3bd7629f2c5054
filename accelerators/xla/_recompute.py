"""Activation checkpointing. torch's own neither replays XLA's generator nor stops the compiler from undoing it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.utils import _pytree as pytree
from torch_xla.utils.checkpoint import checkpoint

T = TypeVar("T")


def recompute(function: Callable[..., T], args: tuple[Any, ...], device: torch.device) -> T:
    if not torch.is_grad_enabled():
        return function(*args)
    # torch_xla's checkpoint follows only the tensors that it is given and returns directly, so nests travel flat.
    inputs, input_layout = pytree.tree_flatten(args)
    output_layouts = []

    def segment(anchor: torch.Tensor, *leaves: Any) -> tuple[Any, ...]:
        outputs, layout = pytree.tree_flatten(function(*pytree.tree_unflatten(leaves, input_layout)))
        output_layouts.append(layout)
        return (anchor.clone(), *outputs)

    # Without an input that needs a gradient, the parameters inside would get none.
    anchor = torch.zeros((), device=device, requires_grad=True)
    _, *outputs = checkpoint(segment, anchor, *inputs)
    return cast(T, pytree.tree_unflatten(outputs, output_layouts[0]))
