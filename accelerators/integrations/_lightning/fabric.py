"""The parts of Fabric that move data without asking the strategy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.wrappers import _FabricDataLoader

from accelerators import Device
from accelerators.integrations._batches import device_batches
from accelerators.integrations._lightning.strategy import SharedStrategy


class DeviceLoader(_FabricDataLoader):
    """Ends a step after each batch, which is the only sign that Fabric gives of an evaluation step."""

    def __init__(self, loader: _FabricDataLoader, device: Device) -> None:
        super().__init__(loader._dataloader)
        self._target = loader.device
        self._mover = device

    @property
    def device(self) -> torch.device | None:
        return self._target

    def __iter__(self) -> Iterator[Any]:
        return device_batches(self._mover, super().__iter__(), move=self._target is not None, non_blocking=True)


def extend_fabric() -> None:
    """Send data through `Device.to`, which refuses what the device would truncate. Only for our strategy."""
    fabric_class: Any = Fabric
    original_setup, original_move = fabric_class._setup_dataloader, fabric_class.to_device

    @functools.wraps(original_setup)
    def setup_dataloader(self: Fabric, *args: Any, **kwargs: Any) -> Any:
        loader = original_setup(self, *args, **kwargs)
        return DeviceLoader(loader, self.strategy._device) if isinstance(self.strategy, SharedStrategy) else loader

    @functools.wraps(original_move)
    def to_device(self: Fabric, obj: Any) -> Any:
        if isinstance(self.strategy, SharedStrategy) and not isinstance(obj, torch.nn.Module):
            return self.strategy._device.to(obj, non_blocking=True)
        return original_move(self, obj)

    fabric_class._setup_dataloader, fabric_class.to_device = setup_dataloader, to_device
    fabric_class.all_reduce = _moving_first(fabric_class.all_reduce)
    fabric_class.all_gather = _moving_first(fabric_class.all_gather)


def _moving_first(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def checked(self: Fabric, data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.strategy, SharedStrategy) and self._launched:
            data = self.strategy._device.to(data)
        return collective(self, data, *args, **kwargs)

    return checked
