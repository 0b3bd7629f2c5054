"""Lightning's collectives, with its shapes and conventions, on a `Group`."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from accelerators import ArgumentError, CollectiveError, Device, DTypeError, Group

from . import subgroups
from .job import Job
from .upstream import fabric

_Op = Literal["sum", "mean", "min", "max"]
_OPS: dict[str, _Op] = {"sum": "sum", "mean": "mean", "avg": "mean", "min": "min", "max": "max"}


def on_each_tensor(device: Device, target: torch.device, data: Any, collective: Callable[..., torch.Tensor]) -> Any:
    """Run a collective on every number, array and tensor in `data`, and put the results on `target`.

    Lightning would make Python's integers int32, and move all data first, with no range check. Here integers on the
    host are combined there, and a result that the device cannot hold stays there.
    """
    move: Callable[[torch.Tensor], torch.Tensor] = device.to if target.type == device.device_type else torch.Tensor.cpu

    def run(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() or tensor.is_complex():
            tensor = move(tensor)
        elif tensor.device.type != target.type:
            tensor = tensor.to("cpu", copy=True)  # Only a tensor on the device is reduced in place.
        result = collective(tensor)
        try:
            return move(result)
        except DTypeError:
            return result

    def as_int64(number: Integral) -> torch.Tensor:
        return torch.tensor(int(number), device="cpu")

    data = apply_to_collection(data, Integral, as_int64, wrong_dtype=bool)
    for kind, convert in fabric.utilities.apply_func.CONVERSION_DTYPES:
        data = apply_to_collection(data, kind, convert, device="cpu")
    return apply_to_collection(data, torch.Tensor, run)


def gather(job: Job, tensor: torch.Tensor, process_group: Any, grad: bool) -> torch.Tensor:
    if subgroups.is_subgroup(process_group):
        gathered = subgroups.all_gather(job.device, tensor, process_group, grad)
        return gathered if tensor.is_cpu else job.device.to(gathered)
    group, row = joined_group(job), tensor.unsqueeze(0)
    return group.all_gather(row, grad=grad) if group else row if grad else row.detach()


def reduce(job: Job, value: Any, process_group: Any, reduce_op: Any, *, counted: bool = True) -> Any:
    """A rank that is not `counted` adds nothing to a sum over the job, because another rank ran the same batch."""
    op, group = _op(reduce_op), joined_group(job)
    if group is None or not isinstance(value, (torch.Tensor, int, float)):
        return value
    result: Any
    if subgroups.is_subgroup(process_group):
        if not isinstance(value, torch.Tensor):
            return subgroups.all_reduce(job.device, torch.tensor(value, device="cpu"), process_group, op).item()
        result = subgroups.all_reduce(job.device, value, process_group, op)
        result = result.cpu() if value.is_cpu else job.device.to(result)
    elif op == "sum" and not counted:
        result = group.all_reduce(torch.zeros_like(value) if isinstance(value, torch.Tensor) else type(value)())
    else:
        result = group.all_reduce(value, op)
    if isinstance(value, torch.Tensor) and result.dtype == value.dtype:
        value.data.copy_(result)  # Lightning promises to reduce in place.
        return value
    return result


def joined_group(job: Job) -> Group | None:
    group = job.group
    if group is None and job.ranks.world_size > 1:
        raise CollectiveError(
            f"The {job.ranks.world_size} ranks have no process group yet, so this one would see only its own value. "
            "Call this after the Trainer has started a run, or after Fabric.launch()."
        )
    return group


def _op(reduce_op: Any) -> _Op:
    if reduce_op is None:
        return "sum"
    # torch's ReduceOp is either a member of an enum or an object that holds one.
    name = reduce_op if isinstance(reduce_op, str) else getattr(getattr(reduce_op, "op", reduce_op), "name", "")
    if (op := _OPS.get(name.strip().lower())) is None:
        raise ArgumentError(f"reduce_op={reduce_op!r} is not offered on every device. Use {', '.join(_OPS)}.")
    return op
