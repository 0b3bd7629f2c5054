"""Stands in for `torch_neuronx.neuron`, which is `torch.neuron`, after torch_neuronx/neuron.py."""

from __future__ import annotations

import struct as _struct
import types as _types
import typing as _typing

import torch as _torch

from accelerators_neuron.simulation.native import _lanes
from accelerators_neuron.simulation.native._runtime import runtime as _runtime

_device = _runtime.device
_philox = (0, 0)  # A seed and an offset, which the operators on the chip neither read nor advance.
_last_seed_state: tuple[int, int] | None = None


def init() -> None:
    _device.start()


def is_initialized() -> bool:
    return _device.started


def device_count() -> int:
    """The vendor warns that this may start the runtime, so here it does."""
    init()
    return _runtime.local_world_size or _runtime.core_count()


def is_available() -> bool:
    try:
        return device_count() > 0
    except Exception:
        return False


def current_device() -> int:
    return _device.current_index


def set_device(device: int | _torch.device) -> None:
    index = getattr(device, "index", device)
    index = current_device() if index is None else index
    # The first check is in torch_neuronx/__init__.py, the second in csrc/core/NeuronDevice.cpp.
    if not isinstance(index, int) or not 0 <= index < (_runtime.local_world_size or _runtime.core_count()):
        raise ValueError(f"Invalid device id: {index}")
    if index not in _runtime.indices():
        raise ValueError(f"Device index {index} is out of range for this process")
    _device.current_index = index


def get_device_name(device: int | _torch.device = 0) -> str:
    return f"neuron:{device}" if isinstance(device, int) else str(device)


def get_device_properties(device: _torch.device | str | None = None) -> _typing.Any:
    init()
    return _types.SimpleNamespace(name=get_device_name(current_device()), total_memory=_device.total_memory)


def get_amp_supported_dtype() -> list[_torch.dtype]:
    return [_torch.float32, _torch.float16, _torch.bfloat16]


def is_bf16_supported() -> bool:
    return True


def synchronize(device: _typing.Any = None) -> None:
    """Every simulated operator has finished by the time it returns."""


def Stream(**kwargs: _typing.Any) -> _typing.Any:
    """A function that takes keywords only, not a class."""
    return _device.streams.Stream(**kwargs)


def Event(enable_timing: bool = False, blocking: bool = False) -> _typing.Any:
    return _device.streams.Event(enable_timing, blocking)


stream, set_stream = _device.streams.stream, _device.streams.set_stream
current_stream, default_stream = _device.streams.current_stream, _device.streams.default_stream


def empty_cache() -> None:
    """The simulated device caches no memory."""


def memory_allocated(device: _typing.Any = None) -> int:
    return _device.memory_allocated


def max_memory_allocated(device: _typing.Any = None) -> int:
    return _device.max_memory_allocated


def reset_peak_memory_stats(device: _typing.Any = None) -> None:
    _device.reset_peak_memory()


def manual_seed(seed: int) -> None:
    global _philox
    _runtime.count_generators()
    _philox = (int(seed) % 2**64, 0)
    _set_device_rng_seed(int(seed))


manual_seed_all = manual_seed


def _set_device_rng_seed(seed: int) -> None:
    """Before the runtime starts, the vendor defers this to `_lazy_init`, with the same result."""
    _device.manual_seed(seed & 0xFFFFFFFF)
    _lanes.rebuild()


def get_rng_state(device: _typing.Any = None) -> _torch.Tensor:
    return _torch.tensor(list(_struct.pack("QQ", *_philox)), dtype=_torch.uint8, device="cpu")


def set_rng_state(state: _torch.Tensor, device: _typing.Any = None) -> None:
    """A state that differs from the last one also reseeds the generators of the CPU and of the chip."""
    global _philox, _last_seed_state
    if state.dtype != _torch.uint8 or state.numel() not in (8, 16):
        raise RuntimeError("The RNG state must be a byte tensor of 8 or 16 elements")
    seed, offset = _philox = _struct.unpack("QQ", bytes(state.tolist()).ljust(16, b"\0"))
    if _philox != _last_seed_state:
        _last_seed_state = _philox
        _torch.default_generator.manual_seed(seed ^ offset)
        _set_device_rng_seed(seed ^ offset)


def _is_in_bad_fork() -> bool:
    return _runtime.in_bad_fork
