"""Exact collectives on a part of the ranks. Lightning names one by torch's process group, which has no `Group`."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accelerators import Device


def is_subgroup(process_group: Any) -> bool:
    return process_group is not None and process_group is not dist.group.WORLD


def all_gather(device: Device, tensor: Tensor, process_group: Any, grad: bool = False) -> Tensor:
    """Every member's tensor, stacked. Integers come back on the CPU."""
    gather: Any = _Gather.apply
    rows = tensor.unsqueeze(0) if grad else tensor.detach().unsqueeze(0)
    if rows.is_floating_point() or rows.is_complex():
        wide = device.to(rows.to(torch.promote_types(rows.dtype, torch.float32)))
        return torch.cat(gather(wide.contiguous(), process_group)).to(tensor.device, tensor.dtype)
    # Every backend carries float32, which holds 16 bits exactly. So each integer travels as four of them.
    pieces = rows.cpu().long().reshape(1, -1).contiguous().view(torch.int16)
    gathered = torch.cat(gather(device.to(pieces.float()), process_group))
    device.mark_step()
    return gathered.cpu().short().view(torch.int64).view(len(gathered), *tensor.shape).to(tensor.dtype)


def all_gather_uneven(device: Device, tensor: Tensor, process_group: Any) -> list[Tensor]:
    """Every member's tensor, on the CPU. Their sizes may differ, but not their number of dimensions."""
    sizes = all_gather(device, torch.tensor([tensor.numel(), *tensor.shape], device="cpu"), process_group).tolist()
    longest = max(1, *(count for count, *_ in sizes))
    flat = tensor.detach().cpu().flatten()
    rows = all_gather(device, torch.cat([flat, flat.new_zeros(longest - len(flat))]), process_group)
    return [row[:count].view(shape) for row, (count, *shape) in zip(rows, sizes, strict=True)]


class _Gather(torch.autograd.Function):
    """torch's own differentiable gather needs all_to_all or scatter, which some backends lack on a subgroup."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, process_group: Any) -> tuple[Tensor, ...]:
        ctx.process_group = process_group
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(process_group))]
        dist.all_gather(parts, tensor, process_group)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = torch.stack(gradients)
        dist.all_reduce(total, group=ctx.process_group)
        # The index is a tensor, because a constant would give each rank of a lazy device another graph.
        own = torch.tensor([dist.get_rank(ctx.process_group)], device="cpu").to(total.device)
        return total.index_select(0, own)[0], None


def all_reduce(device: Device, tensor: Tensor, process_group: Any, op: str) -> Tensor:
    """A new tensor, as from `Group.all_reduce`. Integers come back on the CPU."""
    is_float = tensor.is_floating_point() or tensor.is_complex()
    if is_float and op in ("sum", "mean"):
        total = device.to(tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True))
        dist.all_reduce(total, group=process_group)  # Not every backend has ReduceOp.AVG.
        return (total / dist.get_world_size(process_group) if op == "mean" else total).to(tensor.dtype)
    rows = all_gather(device, tensor, process_group)
    if op == "mean":
        return rows.double().mean(0).float()
    if op == "sum":
        return rows.sum(0, dtype=None if rows.dtype == torch.bool else rows.dtype)
    return rows.amin(0) if op == "min" else rows.amax(0)
