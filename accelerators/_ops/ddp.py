"""`Device.data_parallel` on an eager device."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.nn.parallel import DistributedDataParallel

from accelerators._ops.wrappers import SingleRank
from accelerators.errors import ArgumentError, CollectiveError, PlacementError

if TYPE_CHECKING:
    from accelerators.protocol import Device, Group
    from accelerators.protocol._parallel import ParallelModule


def data_parallel(
    device: Device, group: Group | None, module: torch.nn.Module, options: dict[str, Any]
) -> ParallelModule:
    if unknown := options.keys() - inspect.signature(DistributedDataParallel.__init__).parameters.keys():
        raise ArgumentError(f"DistributedDataParallel has no option {', '.join(sorted(unknown))}.")
    for name, parameter in module.named_parameters():
        if parameter.device.type != device.torch_device.type:
            raise PlacementError(
                f"The parameter {name} is on {parameter.device}, not on {device.torch_device}. "
                "Write device.data_parallel(device.to(module))."
            )
    if group is None or group.world_size == 1:
        return SingleRank(module)
    if "float32" not in device.dtypes.reducible:
        raise CollectiveError(f"{device.distributed_backend} cannot average gradients on {device.name}. Use one rank.")
    return cast("ParallelModule", DistributedDataParallel(module, **options))
