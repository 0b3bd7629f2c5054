"""Lightning Fabric on any registered device: `Fabric(strategy=DeviceStrategy())`, or `strategy="accelerators"`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accelerators.integrations._extras import needs_extra
from accelerators.upstream import require

with needs_extra("lightning"):
    from lightning.fabric.strategies.ddp import DDPStrategy

    from accelerators.integrations._lightning import members

    require("lightning", members.FABRIC)

import torch
from torch.nn import Module
from torch.optim import Optimizer

from accelerators import Device, unwrap
from accelerators.integrations._lightning import checkpoints, collectives, modules, sharding
from accelerators.integrations._lightning.fabric import extend_fabric
from accelerators.integrations._lightning.precision import FabricMixedPrecision, steps_plainly
from accelerators.integrations._lightning.strategy import SharedStrategy
from accelerators.integrations._replicas import is_replica
from accelerators.integrations._sharding.optimizers import follow_shards, recording_shards
from accelerators.integrations._sharding.whole_state import load_optimizer

__all__ = ["DeviceStrategy"]


# A pickled strategy, as in a stored Trainer or Fabric, names this class under this module.
class DeviceStrategy(SharedStrategy, DDPStrategy):
    """Runs Fabric on the named device, or on the one that `get_device()` chooses, with one rank or many.

    `shard` is True or a dict of the options of `Device.shard`. `timeout` and `join_timeout` go to
    `Device.init_process_group`, and other options to `Device.data_parallel`.
    """

    @property
    def distributed_sampler_kwargs(self) -> Any:
        """None for a single rank, so that Fabric leaves its samplers alone."""
        return super().distributed_sampler_kwargs if self.world_size > 1 else None

    def setup_environment(self) -> None:
        super().setup_environment()
        self._announce()

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        self._start_early()
        return super().tensor_init_context()

    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        if self._shard is None:
            with super().module_init_context(empty_init):
                yield
        else:
            with self._init_for_sharding(empty_init), self.precision.module_init_context():
                yield

    def module_to_device(self, module: Module) -> None:
        self._device.to(module)

    def setup_module(self, module: Module) -> Any:
        if self._shard is None:
            return self._replicate(module)
        with recording_shards(module):
            return sharding.shard(self._job, module, self._shard)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        follow_shards(optimizer)
        if all(parameter.device == self.root_device for parameter in optimizer.state):
            modules.move_state(optimizer, self.root_device)
        return optimizer

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if steps_plainly(self.precision) and kwargs.keys() <= {"closure"}:
            return self._device.step(optimizer, kwargs.get("closure"))
        self._device.mark_step()
        output = super().optimizer_step(optimizer, **kwargs)
        self._device.mark_step()
        return output

    def clip_gradients_norm(
        self,
        module: Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> torch.Tensor:
        if self._shard is None:
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        self.precision.unscale_gradients(optimizer)
        norm = sharding.clip(self._job, optimizer, max_norm, float(norm_type))
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "The gradients' norm is non-finite, so they cannot be clipped. To go on, pass error_if_nonfinite=False."
            )
        return norm

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return collectives.reduce(self._job, tensor, group, reduce_op)

    def get_module_state_dict(self, module: Module) -> dict[str, Any]:
        return unwrap(module).state_dict() if self._shard is None else self._device.full_state_dict(module)

    def load_module_state_dict(self, module: Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        unwrap(module).load_state_dict(state_dict, strict=strict)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: dict[str, Any] | None = None
    ) -> None:
        if self._shard is not None:
            # Not in get_optimizer_state, so that an optimizer's own state_dict stays a share that it can load again.
            whole = self._device.full_state_dict
            state = {key: whole(each) if isinstance(each, Optimizer) else each for key, each in state.items()}
        checkpoint = self._convert_stateful_objects_in_state(state, filter=filter or {})
        checkpoints.write(self._job, self.checkpoint_io, checkpoint, path, storage_options)

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Later releases of Lightning pass more arguments."""
        if self._shard is None or not state or isinstance(state, Module):
            return super().load_checkpoint(path, state, *args, **kwargs)
        if isinstance(state, Optimizer):
            load_optimizer(state, super().load_checkpoint(path, None, *args, **kwargs))
            return {}
        # Lightning replaces what is not stateful with the stored value.
        optimizers = {key: each for key, each in state.items() if isinstance(each, Optimizer)}
        loaded = {**state, **dict.fromkeys(optimizers)}
        rest = super().load_checkpoint(path, loaded, *args, **kwargs)
        for key, optimizer in optimizers.items():
            if (stored := loaded.pop(key)) is not None:
                load_optimizer(optimizer, stored)
        state.update(loaded)
        return rest

    def _use_mixed_precision(self, precision: str) -> None:
        self.precision = FabricMixedPrecision(precision, self._device)

    def _configure_launcher(self) -> None:
        self._plan(self.precision)
        self._backward_sync_control = _MicroBatches(self._device)  # type: ignore[assignment]
        if self.world_size > 1:
            super()._configure_launcher()


class _MicroBatches:
    def __init__(self, device: Device) -> None:
        self._device = device

    @contextmanager
    def no_backward_sync(self, module: Any, enabled: bool) -> Iterator[None]:
        with module.no_sync() if enabled and is_replica(module) else nullcontext():
            yield
        if enabled:
            self._device.mark_step()


extend_fabric(DeviceStrategy)
