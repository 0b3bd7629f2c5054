"""Lightning Fabric on any registered device: `Fabric(strategy=DeviceStrategy())`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accelerators.integrations._extras import needs_extra

with needs_extra("lightning"):
    from lightning.fabric.connector import _Connector
    from lightning.fabric.plugins import CheckpointIO
    from lightning.fabric.strategies.ddp import DDPStrategy
    from lightning.fabric.strategies.strategy import _BackwardSyncControl
    from lightning.fabric.utilities.optimizer import _optimizer_to_device

from torch.nn import Module
from torch.optim import Optimizer

from accelerators import Device
from accelerators.integrations._lightning import checkpoints, collectives
from accelerators.integrations._lightning.connector import extend_connector
from accelerators.integrations._lightning.fabric import extend_fabric
from accelerators.integrations._lightning.precision import FabricMixedPrecision, steps_plainly
from accelerators.integrations._lightning.strategy import SharedStrategy
from accelerators.integrations._replicas import is_replica

__all__ = ["DeviceStrategy"]


class DeviceStrategy(SharedStrategy, DDPStrategy):
    """Runs Fabric on the named device, or on the one that `get_device()` chooses, with one rank or many.

    `timeout` and `join_timeout` go to `Device.init_process_group`, and other options to `Device.data_parallel`.
    """

    @property
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = checkpoints.DeviceCheckpointIO(self._device)
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @property
    def distributed_sampler_kwargs(self) -> Any:
        """None for a single rank, so that Fabric leaves its samplers alone."""
        return super().distributed_sampler_kwargs if self.world_size > 1 else None

    def setup_environment(self) -> None:
        super().setup_environment()
        self._announce()

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        self._follow_seed()
        return super().module_init_context(empty_init)

    def module_to_device(self, module: Module) -> None:
        self._device.to(module)

    def setup_module(self, module: Module) -> Any:
        self._follow_seed()
        return self._replicate(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if all(parameter.device == self.root_device for parameter in optimizer.state):
            _optimizer_to_device(optimizer, self.root_device)
        return optimizer

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if steps_plainly(self.precision) and kwargs.keys() <= {"closure"}:
            return self._device.step(optimizer, kwargs.get("closure"))
        self._device.mark_step()
        output = super().optimizer_step(optimizer, **kwargs)
        self._device.mark_step()
        return output

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if collectives.is_subgroup(group):
            return super().all_reduce(tensor, group, reduce_op)
        return collectives.reduce(self._job, tensor, reduce_op)

    def get_module_state_dict(self, module: Module) -> dict[str, Any]:
        return _unwrapped(module).state_dict()

    def load_module_state_dict(self, module: Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        _unwrapped(module).load_state_dict(state_dict, strict=strict)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: dict[str, Any] | None = None
    ) -> None:
        checkpoint = self._convert_stateful_objects_in_state(state, filter=filter or {})
        checkpoints.write(self._job, self.checkpoint_io, checkpoint, path, storage_options)

    def _use_mixed_precision(self, precision: str) -> None:
        self.precision = FabricMixedPrecision(precision, self._device)

    def _configure_launcher(self) -> None:
        self._plan(self.precision)
        self._backward_sync_control = _MicroBatches(self._device)
        if self.world_size > 1:
            super()._configure_launcher()


class _MicroBatches(_BackwardSyncControl):
    def __init__(self, device: Device) -> None:
        self._device = device

    @contextmanager
    def no_backward_sync(self, module: Any, enabled: bool) -> Iterator[None]:
        with module.no_sync() if enabled and is_replica(module) else nullcontext():
            yield
        if enabled:
            self._device.mark_step()


def _unwrapped(module: Module) -> Module:
    return module.get_submodule("module") if is_replica(module) else module


extend_connector(_Connector, DeviceStrategy)
extend_fabric()
