"""The `Accelerator` that both adapters train with."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs, DynamoBackend, InitProcessGroupKwargs, compile_regions

from accelerators import ArgumentError, Device, DTypeError, unwrap
from accelerators.integrations._huggingface import loaders, models, state
from accelerators.integrations._huggingface.collectives import ExactCollectives
from accelerators.integrations._huggingface.optimizer import DeviceOptimizer
from accelerators.integrations._huggingface.saving import PortableFiles
from accelerators.integrations._replicas import is_replica

_SHARDING = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "parallelism_config")
_DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast_dtype(device: Device, mixed_precision: object) -> torch.dtype | None:
    """The dtype that a name of Accelerate's stands for, if the device has autocast to it."""
    name = str(mixed_precision).lower()
    if name not in _DTYPES:
        raise DTypeError(f"mixed_precision is {name!r}, which is no autocast dtype. Use {' or '.join(_DTYPES)}.")
    with device.autocast(_DTYPES[name], enabled=name != "no"):
        return _DTYPES[name]


class DeviceAccelerator(ExactCollectives, PortableFiles):
    def __init__(self, device: Device, **options: Any) -> None:
        state.refuse_sharding({name: options.get(name) for name in (*_SHARDING, "torch_tp_plugin")})
        handlers = options.get("kwargs_handlers") or ()
        state.join(device, *(each.timeout for each in handlers if isinstance(each, InitProcessGroupKwargs)))
        autocast_dtype(device, options.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION", "no"))
        super().__init__(**options)
        state.verify(self.state)
        self._device = device
        self._dtype = autocast_dtype(device, self.mixed_precision)
        # Accelerate would turn autocast off, or scale on another device, where it does not know this one.
        self.native_amp = self._dtype is not None
        if self._dtype is torch.float16:
            scaler_options = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
            self.scaler = torch.amp.GradScaler(device.device_type, **scaler_options)
        dynamo = self.state.dynamo_plugin
        self.compile_options = None if dynamo.backend == DynamoBackend.NO else dynamo.to_kwargs()

    @functools.cached_property
    def _frozen(self) -> dict[torch.nn.Module, torch.nn.Module | None]:
        """Each model that was wholly frozen when it was prepared, and the wrapper of its holder once it has thawed."""
        return {}

    def prepare(self, *args: Any, device_placement: list[bool | None] | None = None) -> Any:
        state.verify(self.state)
        # Models go first, so that an optimizer's state can follow its parameters to the device.
        objects = list(args)
        for index, (each, placement) in enumerate(zip(args, device_placement or [None] * len(args), strict=False)):
            if isinstance(each, torch.nn.Module):
                objects[index] = self.prepare_model(each, placement)
        return super().prepare(*objects, device_placement=device_placement)

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> torch.nn.Module:
        state.verify(self.state)
        bare = self.unwrap_model(model, keep_torch_compile=False)
        moves = self.device_placement if device_placement is None else device_placement
        if moves and not self.verify_device_map(bare):
            models.place(bare, self._device)
            for optimizer in self._optimizers:
                models.place_state(optimizer.optimizer)
        models.require_placed(bare, self._device)
        if bare not in self._models:
            self._models.append(bare)
        if self.native_amp:
            models.add_autocast(bare, self.autocast)
        if self.compile_options is not None and model is bare:
            regional = self.state.dynamo_plugin.use_regional_compilation
            model = (compile_regions if regional else self._device.compile)(model, **self.compile_options)
        # Accelerate's own `_is_accelerate_prepared` is also set on a model that was prepared only for evaluation.
        if not evaluation_mode and self.num_processes > 1 and not any(map(is_replica, model.modules())):
            for part in model.modules():
                self._frozen.pop(unwrap(part), None)
            if models.trains(model):
                model = models.replicate(model, self._device, self.ddp_handler)
            else:
                self._frozen[bare] = None
        vars(model)["_is_accelerate_prepared"] = True
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, DeviceOptimizer):
            models.place_state(optimizer)
            optimizer = DeviceOptimizer(optimizer, self.scaler)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        if not isinstance(data_loader, (loaders.DeviceShard, loaders.DeviceDispatcher)):
            data_loader = loaders.adapt(
                super().prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch), self.rng_types
            )
            self._dataloaders.pop()
        if data_loader not in self._dataloaders:
            self._dataloaders.append(data_loader)
        return data_loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return loaders.adapt(super().skip_first_batches(dataloader, num_batches), self.rng_types)

    def unwrap_model(self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        if not keep_torch_compile:
            model = unwrap(model)
        if is_replica(model):
            model = model.module
        return super().unwrap_model(model, keep_fp32_wrapper, keep_torch_compile)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        for model, replica in self._frozen.items():
            if replica is None and models.trains(model):
                replica = models.replicate(models.FrozenModel(model), self._device, self.ddp_handler)
                self._frozen[model] = replica
            if replica is not None:
                with nullcontext() if self.sync_gradients else self.no_sync(replica):
                    replica(loss)
        super().backward(loss, **kwargs)
        if not self.sync_gradients:
            self._device.mark_step()

    def free_memory(self, *objects: Any) -> Any:
        self._frozen.clear()
        return super().free_memory(*objects)

    @contextmanager
    def autocast(self, autocast_handler: AutocastKwargs | None = None) -> Iterator[None]:
        handler = autocast_handler or self.autocast_handler or AutocastKwargs()
        if self._dtype is None:
            yield
            return
        with self._device.autocast(self._dtype, enabled=handler.enabled):
            if handler.cache_enabled is not None:
                torch.set_autocast_cache_enabled(handler.cache_enabled)  # Leaving autocast restores it.
            yield

    @staticmethod
    @contextmanager
    def trigger_sync_in_backward(model: Any) -> Iterator[None]:
        if is_replica(model) and not isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise ArgumentError(
                "trigger_sync_in_backward() reaches into DistributedDataParallel, which this device does not use. "
                "Run the last forward and backward pass outside no_sync() instead."
            )
        with Accelerator.trigger_sync_in_backward(model):
            yield

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        if self.num_processes > 1 and not (self.even_batches if even_batches is None else even_batches):
            raise ArgumentError(
                "Accelerate joins uneven inputs only on devices that it detects itself, so ranks with fewer batches "
                "would leave the others waiting. Keep even_batches=True, or give the loader drop_last=True."
            )
        return super().join_uneven_inputs(joinables, even_batches)
