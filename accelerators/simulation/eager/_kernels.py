"""The device's operators: the CPU's own, run on the same bytes, with a real device's strictness around them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from accelerators.simulation.eager import _generators, _internals
from accelerators.simulation.eager._memory import CPU, on_host, take_over
from accelerators.simulation.eager._state import DeviceState

_RETURNS_VIEW = re.compile(r"\(a( -> \*)?\)")
# These change only sizes and strides, though their schemas do not say so.
_RESHAPING = re.compile(
    r"(_unsafe_view|unsafe_split\w*|lift|is_set_to|set_\.source_\w+|(as_strided|t|transpose|(un)?squeeze|detach)_)(\.|$)"
)
# Their generic kernels do nothing but call operators that are implemented here.
_COMPOSED = frozenset({"resize_as_", "is_pinned", "is_same_size", "_pack_padded_sequence"})
_TAKES_CPU_INDICES = re.compile(r"_?(unsafe_)?index(_put(_impl)?_?)?(\.|$)")


def install(device: DeviceState) -> None:
    special: dict[str, Callable[..., Any]] = {
        "copy_": _copy,
        "_copy_from": lambda device, source, target, non_blocking=False: _copy(device, target, source),
        "_to_copy": _to_copy,
        "resize_": _resize,
        "set_": lambda device, tensor: tensor.set_(tensor.new_empty(0)),
        "view.dtype": _view_as_dtype,
        "_efficientzerotensor": lambda device, size, /, **options: torch.zeros(size, **options),  # It has no bytes.
        "histc": _histc,
        "native_layer_norm_backward": _layer_norm_backward,
        "record_stream": lambda device, tensor, stream: None,
        "_has_compatible_shallow_copy_type": _can_swap_data,
    }
    for name, kernel in special.items():
        _internals.implement(name, functools.partial(kernel, device))
    for name, schema, generic in _internals.cpu_operators():
        if name in special or name in _COMPOSED:
            continue
        if not (_RETURNS_VIEW.search(schema) or _RESHAPING.match(name)):
            _internals.implement(name, _Kernel(device, name))
        elif not generic:
            _internals.implement(name, functools.partial(_reshape, name))


class _Kernel:
    """One operator. There are thousands, so each looks itself up on first use."""

    def __init__(self, device: DeviceState, name: str) -> None:
        self._device, self._name = device, name

    @functools.cached_property
    def _traits(self) -> tuple[Any, list[tuple[int, str]], bool]:
        op = _internals.operator(self._name)
        return op, _internals.written_arguments(op), torch.Tag.nondeterministic_seeded in op.tags

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled("cpu"):
            with _internals.without_autocast("AutocastCPU"):
                return self(*args, **kwargs)
        device = self._device
        op, written, random = self._traits
        call = _Call(self._name)
        host_args = [call.to_host(value) for value in args]
        host_kwargs = {name: call.to_host(value) for name, value in kwargs.items()}
        target = call.device
        if kwargs.get("device") is not None:
            target, host_kwargs["device"] = kwargs["device"], CPU
            if target.type != device.name:  # Such as zeros_like(tensor, device="cpu").
                return op(*host_args, **host_kwargs | {"device": target})
        elif call.stray and not (_TAKES_CPU_INDICES.match(self._name) and not args[0].is_cpu):
            raise call.mixed(CPU)
        target = device._resolve(target)
        outputs = [args[at] if at < len(args) else kwargs.get(name) for at, name in written]
        if any(tensor.is_cpu for tensor in _tensors(outputs)):
            raise call.mixed(CPU)

        if random:
            with device._drawing():
                result = op(*host_args, **host_kwargs)
        else:
            result = op(*host_args, **host_kwargs)

        for tensor in _tensors(outputs):
            _write_back(device, tensor, call.hosts[id(tensor)])
        return call.to_device(result, device, target)


class _Call:
    """The tensors of one call, on both sides."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._originals: dict[int, torch.Tensor] = {}
        self.hosts: dict[int, torch.Tensor] = {}
        self.device: torch.device | None = None
        self.stray = False
        """Whether a CPU tensor other than a scalar is among them."""

    def to_host(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.is_cpu:
                self.stray |= value.dim() > 0
                return value
            if id(value) not in self.hosts:
                if self.device not in (None, value.device):
                    raise self.mixed(value.device)
                self.device = value.device
                # An empty `out=` tensor is there to be resized.
                host = on_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype, device=CPU)
                self.hosts[id(value)], self._originals[id(host)] = host, value
            return self.hosts[id(value)]
        if isinstance(value, list | tuple):
            return [self.to_host(item) for item in value]
        if isinstance(value, torch.Generator) and not _generators.is_on_device(value):
            raise RuntimeError(f"{self._name} expected a generator of the device, but found one on {value.device}")
        return value

    def to_device(self, value: Any, device: DeviceState, target: torch.device) -> Any:
        if isinstance(value, torch.Tensor):
            original = self._originals.get(id(value))
            return device._adopt(value, target) if original is None else original
        if isinstance(value, list | tuple):
            return type(value)(self.to_device(item, device, target) for item in value)
        return value

    def mixed(self, other: torch.device) -> RuntimeError:
        return RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{self.device} and {other}! (in {self._name})"
        )


def _tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from value
        elif value is not None:
            yield value


def _write_back(device: DeviceState, tensor: torch.Tensor, host: torch.Tensor) -> None:
    device._narrow(host)
    if host.shape != tensor.shape:
        if tensor.numel():
            _internals.set_storage(tensor, tensor.untyped_storage(), host.storage_offset(), host.shape, host.stride())
        else:
            take_over(tensor, host, device._usage)


def _can_swap_data(device: DeviceState, *pair: torch.Tensor) -> bool:
    """Whether one can become the other's `.data`. Where not, `Module.to` makes a new parameter."""
    types = ("cpu", device.name) if device.keeps_parameters else (device.name,)
    return all(tensor.layout is torch.strided and tensor.device.type in types for tensor in pair)


def _reshape(name: str, *args: Any, **kwargs: Any) -> Any:
    return _internals.run_cpu_kernel(_internals.operator(name), *args, **kwargs)


def _copy(device: DeviceState, target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    host = target if target.is_cpu else on_host(target)
    uploading = not isinstance(source, torch.Tensor) or source.is_cpu
    host.copy_(source if uploading else on_host(source))
    if not target.is_cpu:
        device._narrow(host, uploaded=uploading)
    return target


def _to_copy(eager: DeviceState, source: torch.Tensor, /, **options: Any) -> torch.Tensor:
    target = options.get("device") or source.device
    arrives = target.type == eager.name
    if arrives and target.index == 0:  # torch fills in 0, not the current index, where the caller gave none.
        target = torch.device(eager.name)
    options.update(device=CPU if arrives else target, non_blocking=False, pin_memory=False)
    host: torch.Tensor = _internals.operator("_to_copy")(source if source.is_cpu else on_host(source), **options)
    return eager._adopt(host, eager._resolve(target), uploaded=source.is_cpu) if arrives else host


def _resize(device: DeviceState, tensor: torch.Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    if tuple(size) == tensor.shape and options.get("memory_format") is None:
        return tensor
    resized = torch.empty(size, dtype=tensor.dtype, device=CPU, **options)
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    room = storage.nbytes() // tensor.element_size() - offset
    if resized.numel() <= room:
        _internals.set_storage(tensor, storage, offset, resized.shape, resized.stride())
    else:
        resized.as_strided((room,), (1,)).copy_(on_host(tensor).as_strided((room,), (1,)))
        take_over(tensor, resized, device._usage)
    return tensor


def _view_as_dtype(device: DeviceState, tensor: torch.Tensor, dtype: torch.dtype) -> Any:
    for wide in {tensor.dtype, dtype} & device.narrowed.keys() if dtype != tensor.dtype else ():
        raise RuntimeError(
            f"Cannot view {tensor.dtype} as {dtype}: {device.name} stores {wide} as {device.narrowed[wide]}, "
            "so its bits are not those that torch expects"
        )
    return _internals.view_as_dtype(tensor, dtype)


def _histc(device: DeviceState, values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """An accelerator counts integers too, into their own dtype, where the CPU's kernel takes floats only."""
    host = on_host(values)
    counts = torch.histc(host if host.is_floating_point() else host.double(), *args, **kwargs)
    return device._adopt(counts.to(values.dtype), values.device)


def _layer_norm_backward(device: DeviceState, *args: Any) -> Any:
    """An accelerator sums the weights' gradients in float32, where the CPU's kernel sums in the input's 16 bits."""
    is_narrow = args[1].element_size() == 2
    wide = [each.float() if is_narrow and isinstance(each, torch.Tensor) else each for each in args]
    gradients = _Kernel(device, "native_layer_norm_backward")(*wide)
    owners = (args[1], args[5], args[6])
    return tuple(each if each is None else each.to(owner.dtype) for each, owner in zip(gradients, owners, strict=True))
