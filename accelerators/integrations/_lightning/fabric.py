"""The parts of Fabric that move data, or demand a launch, without asking the strategy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accelerators import Device
from accelerators.integrations._batches import device_batches

from . import collectives
from .connector import extend_connector
from .strategy import SharedStrategy
from .upstream import fabric


class DeviceLoader(fabric.wrappers._FabricDataLoader):
    """Calls `mark_step` after each batch, because Fabric has no hook at the end of an evaluation step."""

    def __init__(self, loader: fabric.wrappers._FabricDataLoader, device: Device) -> None:
        super().__init__(loader._dataloader)
        self._target = loader.device
        self._mover = device

    @property
    def device(self) -> torch.device | None:
        return self._target

    def __iter__(self) -> Iterator[Any]:
        return device_batches(self._mover, super().__iter__(), move=self._target is not None, non_blocking=True)


def extend_fabric(strategy_class: type[SharedStrategy]) -> None:
    """A Fabric with any other strategy behaves as before."""
    extend_connector(fabric.connector._Connector, fabric.strategies.STRATEGY_REGISTRY, strategy_class)
    _wrap("setup_dataloaders", _setup_dataloaders)
    _wrap("to_device", _to_device)
    _wrap("all_reduce", _all_reduce)
    _wrap("all_gather", _all_gather)
    _wrap("_move_model_to_device", _move_unless_sharded)
    _wrap("_validate_launched", _launch_one_rank)


def _wrap(name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(fabric.Fabric, name)

    @functools.wraps(original)
    def method(self: fabric.Fabric, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.strategy, SharedStrategy):
            return replacement(self, original.__get__(self), *args, **kwargs)
        return original(self, *args, **kwargs)

    setattr(fabric.Fabric, name, method)


def _setup_dataloaders(self: Any, original: Callable[..., Any], *loaders: Any, **kwargs: Any) -> Any:
    made, device = original(*loaders, **kwargs), self.strategy._device
    if kwargs.get("use_distributed_sampler", True):
        for loader in filter(self._requires_distributed_sampler, loaders):
            self.strategy._require_same_data(loader)
    return [DeviceLoader(each, device) for each in made] if isinstance(made, list) else DeviceLoader(made, device)


def _to_device(self: Any, original: Callable[..., Any], obj: Any) -> Any:
    """`Device.to` refuses what the device would truncate."""
    return original(obj) if isinstance(obj, torch.nn.Module) else self.strategy._device.to(obj, non_blocking=True)


def _all_reduce(self: Any, original: Any, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
    self._validate_launched()
    reduce = functools.partial(self.strategy.all_reduce, group=group, reduce_op=reduce_op)
    return collectives.on_each_tensor(self.strategy._device, self.device, data, reduce)


def _all_gather(self: Any, original: Any, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
    self._validate_launched()
    gather = functools.partial(self.strategy.all_gather, group=group, sync_grads=sync_grads)
    return collectives.on_each_tensor(self.strategy._device, self.device, data, gather)


def _move_unless_sharded(self: Any, original: Callable[..., Any], model: torch.nn.Module, **options: Any) -> Any:
    """`setup` would put the whole model on the device before the strategy sees it."""
    return original(model, **options) if self.strategy._shard is None else model


def _launch_one_rank(self: Any, original: Callable[[], None]) -> None:
    """Fabric needs no `launch()` for one device, but only under its own strategy for that."""
    if not self._launched and self.world_size == 1:
        self.launch()
    original()
