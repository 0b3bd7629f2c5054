"""What scripts wrap around a model: data parallelism, batch norms, recomputation and compiling."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from accelerators._from_cuda import groups, tensors
from accelerators._from_cuda.process import UnmappedError, note, nothing, started_device, state
from accelerators._from_cuda.steps import mark_step

_CUDA_BACKENDS = ("inductor", "cudagraphs")
_left_uncompiled: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _moved(inputs: Any) -> Any:
    """The tensors among a wrapper's inputs, on the device. Other objects stay themselves, as in torch."""
    if isinstance(inputs, torch.Tensor):
        return inputs if inputs.device.type == state.kind else tensors.to(inputs, tensors.seen_device())
    if isinstance(inputs, tuple) and hasattr(inputs, "_fields"):
        return type(inputs)(*map(_moved, inputs))
    if type(inputs) in (list, tuple):
        return type(inputs)([_moved(each) for each in inputs])
    return {key: _moved(value) for key, value in inputs.items()} if type(inputs) is dict else inputs


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Holds the wrapper that `Device.data_parallel` returns, so that scripts can subclass it and compare its type."""

    _wrapper: Any

    def __init__(self, module: nn.Module, device_ids: Any = None, output_device: Any = None, **options: Any) -> None:
        nn.Module.__init__(self)
        note("ddp")
        for gpu in device_ids or ():
            tensors.real_device(gpu, "ddp")
        if groups.find(options.get("process_group")) is groups.job():
            options.pop("process_group", None)
        _synchronize_batchnorms(module)
        self.module, self.device_ids, self.output_device = module, device_ids, output_device
        vars(self)["_wrapper"] = state.device.data_parallel(module, **options)  # Not a child, which would add keys.

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if self.device_ids:
            inputs, options = _moved(inputs), _moved(options)
        # What only some ranks have recorded, such as rank 0's metrics, must not join the graph that averages gradients.
        mark_step()
        return self._wrapper(*inputs, **options)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_wrapper" not in vars(self):
                raise
            return getattr(self._wrapper, name)

    __getstate__, __setstate__ = nn.Module.__getstate__, nn.Module.__setstate__

    @property
    def require_backward_grad_sync(self) -> bool:
        return bool(self._wrapper.require_backward_grad_sync)

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._wrapper.require_backward_grad_sync = value

    def train(self, mode: bool = True) -> DistributedDataParallel:
        self._wrapper.training = mode
        return nn.Module.train(self, mode)

    def no_sync(self) -> Any:
        return self._wrapper.no_sync()

    def join(self, *args: Any, **options: Any) -> Any:
        return self._feature("join", "Give every rank the same number of batches.")(*args, **options) or nullcontext()

    def register_comm_hook(self, state: object, hook: Any) -> None:
        # torch refuses its bfloat16 hooks without NCCL, by their names, although they need nothing of it.
        self._feature("register_comm_hook", "Leave the hook out.")(state, lambda state, bucket: hook(state, bucket))

    def _feature(self, name: str, remedy: str) -> Any:
        if not hasattr(self._wrapper, name) and groups.job().world_size > 1:
            raise UnmappedError(f"Data parallelism on {state.device.name} has no {name}(). {remedy}")
        return getattr(self._wrapper, name, nothing)


class DataParallel(nn.DataParallel[nn.Module]):
    """torch's class as it behaves with one GPU."""

    def __init__(self, module: nn.Module, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        nn.Module.__init__(self)
        for gpu in device_ids or ():
            tensors.real_device(gpu, "data_parallel")
        note("data_parallel")
        self.module, self.dim = started_device().to(module), dim
        self.device_ids, self.output_device = [tensors.current_index()], tensors.current_index()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*_moved(inputs), **_moved(options))


class SyncBatchNorm(_BatchNorm):
    """torch's class needs kernels that only GPUs have."""

    def __init__(self, *args: Any, process_group: Any = None, device: Any = None, **options: Any) -> None:
        if len(args) > 5:
            args, process_group = args[:5], args[5]
        options["device"] = tensors.real_device(device) if tensors.is_gpu(device) else device
        super().__init__(*args, **options)
        self.process_group = process_group
        _synchronize(self)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        _synchronize_batchnorms(converted)
        return converted


def _synchronize_batchnorms(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.SyncBatchNorm:
            layer.__class__ = SyncBatchNorm  # type: ignore[assignment]
            _synchronize(layer)


def _synchronize(layer: Any) -> None:
    note("batchnorm")
    if layer.process_group is not None and groups.find(layer.process_group) is not groups.job():
        raise UnmappedError("SyncBatchNorm takes its statistics over all ranks here. Leave out process_group.")
    layer.process_group = None
    started_device().sync_batchnorm(layer)


def checkpoint(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """torch's own options only choose how to recompute, so the result does not depend on them."""
    own = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")
    options = {name: value for name, value in options.items() if name not in own}
    return started_device().recompute(function, *args, **options)


def checkpoint_sequential(functions: Any, segments: int, input: Any, *_: Any, **__: Any) -> Any:
    def run(layers: list[Any], value: Any) -> Any:
        return functools.reduce(lambda result, layer: layer(result), layers, value)

    layers = list(functions)
    size = len(layers) // segments
    for index in range(segments - 1):
        input = checkpoint(functools.partial(run, layers[index * size :][:size]), input)
    return run(layers[(segments - 1) * size :], input)


def compile(model: Any = None, **options: Any) -> Any:
    if model is None:
        return functools.partial(compile, **options)
    if state.parent_has_device:  # A loader's worker is importing a module that has a decorator.
        return model
    if options.get("backend", "inductor") in _CUDA_BACKENDS:
        options = {name: value for name, value in options.items() if name not in ("backend", "mode", "options")}
    compiled = started_device().compile(model, **options)
    if compiled is model and isinstance(model, nn.Module):
        _left_uncompiled.add(model)
    return compiled


def compile_in_place(module: nn.Module, **options: Any) -> None:
    note("compile")
    module._compiled_call_impl = compile(module._call_impl, **options)


def original(model: Any) -> Any:
    """`model._orig_mod`, also on a stack that compiles by itself, where `compile` returns the module."""
    return model if isinstance(model, nn.Module) and model in _left_uncompiled else model._orig_mod
