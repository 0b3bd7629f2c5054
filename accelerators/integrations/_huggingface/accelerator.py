"""The `Accelerator` that both adapters train with."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import AutocastKwargs, DistributedType, DynamoBackend, InitProcessGroupKwargs, compile_regions

from accelerators import Device, DTypeError, ShardedModule, is_sharded, unwrap
from accelerators.integrations._huggingface import (
    collectives,
    fillers,
    functions,
    loaders,
    models,
    saving,
    sharding,
    state,
    syncing,
)
from accelerators.integrations._huggingface.checkpoints import PortableState
from accelerators.integrations._huggingface.optimizer import DeviceOptimizer
from accelerators.integrations._replicas import is_replica
from accelerators.integrations._sharding.clipping import clip_norm
from accelerators.integrations._sharding.optimizers import follow_shards
from accelerators.integrations._sharding.options import Shard, ranks_per_batch

_SHARDING = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "parallelism_config")
_DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast_dtype(device: Device, mixed_precision: object) -> torch.dtype | None:
    """The dtype that a name of Accelerate's stands for, if the device has autocast to it."""
    name = str(mixed_precision).lower()
    if name not in _DTYPES:
        raise DTypeError(f"mixed_precision is {name!r}, which is no autocast dtype. Use {' or '.join(_DTYPES)}.")
    with device.autocast(_DTYPES[name], enabled=name != "no"):
        return _DTYPES[name]


# A pickled Accelerator of 0.1 or 0.2 names this class under this module.
class DeviceAccelerator(PortableState):
    """Its collectives, loaders, `save` and `unwrap_model` are Accelerate's own, whose functions are redirected."""

    shard_options: dict[str, Any] | None = None
    _has_read_weights = _is_triggered = False

    def __init__(self, device: Device, shard: Shard = False, **options: Any) -> None:
        state.refuse_sharding({name: options.get(name) for name in (*_SHARDING, "torch_tp_plugin")})
        handlers = options.get("kwargs_handlers") or ()
        timeouts = [each.timeout for each in handlers if isinstance(each, InitProcessGroupKwargs)]
        self.shard_options = sharding.checked_options(state.join(device, *timeouts), shard)
        state.share_batches(ranks_per_batch(self.shard_options, state.current_group().world_size))
        functions.redirect()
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

    @property
    def device(self) -> torch.device:
        # Accelerate's constructor refuses mixed precision on devices that it does not know, so it is shown the CPU.
        found: torch.device = self.state.device if "_device" in vars(self) else torch.device("cpu")
        return found

    @functools.cached_property
    def _frozen(self) -> dict[torch.nn.Module, torch.nn.Module | None]:
        """Models that were wholly frozen when prepared. Once one thaws, its value is the wrapper that averages it."""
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
        if self.shard_options is not None or is_sharded(bare):
            model = self._prepare_sharded(model, bare, evaluation_mode)
        else:
            model = self._prepare_whole(model, bare, device_placement, evaluation_mode)
        vars(model)["_is_accelerate_prepared"] = True
        return model

    def _prepare_sharded(self, model: torch.nn.Module, bare: torch.nn.Module, evaluation_mode: bool) -> torch.nn.Module:
        if next(bare.parameters(), None) is None:  # Such as a loss or a metric.
            return self._prepare_whole(model, bare, None, evaluation_mode=True)
        if not is_sharded(bare):
            # Pass a compiled model on as it is, so that `shard` refuses it and names the remedy.
            model = sharding.shard(model, self._device, self._options_for(bare, evaluation_mode))
            for optimizer in self._optimizers:
                follow_shards(optimizer.optimizer)
            models.choose_kernels(bare, self._device)
        elif not isinstance(model, ShardedModule):
            model = ShardedModule(model)
        elif bare in self._models:
            return model
        self._register(bare)
        # Never by regions, for which Accelerate copies the blocks.
        return model if self.compile_options is None else self._device.compile(model, **self.compile_options)

    def _options_for(self, bare: torch.nn.Module, evaluation_mode: bool) -> dict[str, Any]:
        """`weights` fill every model on meta, and the first that trains. A teacher or a critic keeps its values."""
        options = dict(self.shard_options or {})
        if options.get("weights") is None:
            return options
        if any(each.is_meta for each in bare.parameters()) or not (evaluation_mode or self._has_read_weights):
            self._has_read_weights = True
            return options
        if not self._has_read_weights:
            warnings.warn(
                f"This {type(bare).__name__} is only evaluated and is not on meta, so it keeps its values. To fill it "
                "from the weights in shard=, build it under torch.device('meta').",
                stacklevel=4,
            )
        return options | {"weights": None}

    def _prepare_whole(
        self, model: torch.nn.Module, bare: torch.nn.Module, device_placement: bool | None, evaluation_mode: bool
    ) -> torch.nn.Module:
        moves = self.device_placement if device_placement is None else device_placement
        if moves and not self.verify_device_map(bare):
            models.place(bare, self._device)
            for optimizer in self._optimizers:
                models.place_state(optimizer.optimizer)
        self._register(bare)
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
        return model

    def _register(self, bare: torch.nn.Module) -> None:
        models.require_placed(bare, self._device)
        if bare not in self._models:
            self._models.append(bare)
        if self.native_amp:
            models.add_autocast(bare, self.autocast)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        follow_shards(optimizer)
        if not isinstance(optimizer, DeviceOptimizer):
            models.place_state(optimizer)
            optimizer = DeviceOptimizer(optimizer, self.scaler)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        if not isinstance(data_loader, loaders.DeviceLoader):
            return super().prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch)
        if data_loader not in self._dataloaders:
            self._dataloaders.append(data_loader)
        return data_loader

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        for model, replica in self._frozen.items():
            if replica is None and models.trains(model):
                replica = models.replicate(models.FrozenModel(model), self._device, self.ddp_handler)
                self._frozen[model] = replica
            if replica is not None:
                with nullcontext() if self.sync_gradients else self.no_sync(replica):
                    replica(loss)
        super().backward(loss, **kwargs)
        syncing.average_triggered()
        if not self.sync_gradients:
            self._device.mark_step()

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        with collectives.once_per_batch():
            gathered = super().gather_for_metrics(input_data, use_gather_object)
        as_objects = use_gather_object or not fillers.holds_only_tensors(input_data)
        return fillers.without_repeats(gathered, self.gradient_state.active_dataloader, as_objects=as_objects)

    def set_trigger(self) -> None:
        self._is_triggered = True

    def check_trigger(self) -> bool:
        # Accelerate's flag is a device tensor, which on XLA is a constant that gives the ranks different graphs.
        is_triggered, self._is_triggered = self._is_triggered, False
        return bool(state.current_group().all_reduce(int(is_triggered), "max"))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        parameters = _listed(parameters)
        if not any(map(is_sharded, parameters)):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return clip_norm(self._device, parameters, max_norm, float(norm_type))

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        self.unscale_gradients()
        parameters = _listed(parameters)
        # torch's grouped kernels take no mixture of shards and whole tensors.
        torch.nn.utils.clip_grad_value_(parameters, clip_value, False if any(map(is_sharded, parameters)) else None)

    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> dict[str, Any]:
        return saving.host_weights(self.unwrap_model(model) if unwrap else model)

    def save_model(self, model: torch.nn.Module, save_directory: saving.Folder, *args: Any, **kwargs: Any) -> None:
        if saving.skipped_in_dry_run(save_directory):
            return
        super().save_model(model, save_directory, *args, **kwargs)
        if saving.writes(self.project_configuration.save_on_each_node) and os.path.isdir(save_directory):
            saving.save_configs(unwrap(model), save_directory)
        if is_sharded(model):
            self.wait_for_everyone()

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

    trigger_sync_in_backward = staticmethod(syncing.trigger_sync_in_backward)

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        if self.distributed_type != DistributedType.MULTI_CPU:
            return super().join_uneven_inputs(joinables, even_batches)
        # In this mode Accelerate would only warn, and the job would hang.
        return syncing.join_uneven_inputs(joinables, self._dataloaders, even_batches, self.even_batches)


def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
