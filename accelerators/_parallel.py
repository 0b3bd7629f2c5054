"""`Device.data_parallel` on an eager device."""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from accelerators._activation import default_group_exists
from accelerators.errors import ArgumentError, CollectiveError, PlacementError, RendezvousError

if TYPE_CHECKING:
    from accelerators.base import BaseDevice


class SingleRank(torch.nn.Module):
    """DDP's interface and state-dict keys for a world of one, where there is nothing to average."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()


def data_parallel(device: BaseDevice, module: torch.nn.Module, options: dict[str, Any]) -> torch.nn.Module:
    if unknown := options.keys() - inspect.signature(DistributedDataParallel.__init__).parameters.keys():
        raise ArgumentError(f"DistributedDataParallel has no option {', '.join(sorted(unknown))}.")
    for name, parameter in module.named_parameters():
        if parameter.device.type != device.torch_device.type:
            raise PlacementError(
                f"The parameter {name} is on {parameter.device}, not on {device.torch_device}. "
                "Write device.data_parallel(device.to(module))."
            )
    if not default_group_exists():
        ranks = device._activation.ranks
        if ranks and ranks.world_size > 1:
            raise RendezvousError(
                f"{ranks.world_size} ranks were launched but have no process group, so each would train alone. "
                "Call device.init_process_group() first."
            )
        return SingleRank(module)
    if dist.get_world_size() == 1:
        return SingleRank(module)
    if "float32" not in device.dtypes.reducible:
        raise CollectiveError(f"{device.distributed_backend} cannot average gradients on {device.name}. Use one rank.")
    return DistributedDataParallel(module, **options)
