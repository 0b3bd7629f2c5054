"""Clipping some parameters by a norm of any order, as the frameworks offer it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from accelerators import Device, Group


@torch.no_grad()
def clip_norm(
    device: Device, group: Group | None, parameters: Iterable[torch.Tensor], max_norm: float, order: float = 2
) -> torch.Tensor:
    """torch's `clip_grad_norm_`, for any mixture of shards and whole parameters. The norm is a plain tensor."""
    if order == 2:
        return device.clip_grad_norm(torch.nn.ParameterList(parameters), max_norm)
    gradients: list[Any] = [parameter.grad for parameter in parameters if parameter.grad is not None]
    parts = [torch.zeros((), device=device.torch_device)]
    if order == math.inf:
        # torch's own raises on a rank that holds no row of some parameter, and the others then wait.
        held = [each.to_local() if hasattr(each, "to_local") else each.data for each in gradients]
        norm = torch.stack(parts + [each.abs().max().float() for each in held if each.numel()]).max()
        # Gathered, since not every backend's maximum keeps a NaN.
        norm = group.all_gather(norm.view(1)).max() if group else norm
    else:
        # On every stack, the norm of a sharded gradient covers all its shards.
        norms = [torch.linalg.vector_norm(gradient, order) for gradient in gradients]
        whole = [getattr(each, "full_tensor", each.float)().float() for each in norms]
        norm = torch.linalg.vector_norm(torch.stack(whole or parts), order)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor)
    return norm
