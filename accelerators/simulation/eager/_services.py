"""What torch expects of a device besides operators: its module, storages, pinning, `torch.accelerator`, compiling."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from accelerators.simulation.eager import _internals

if TYPE_CHECKING:
    from accelerators.simulation.eager._device import EagerDevice


def install(device: EagerDevice, module: ModuleType) -> None:
    _complete_module(device, module)
    _support_storages(device)
    _answer_accelerator_calls(device)
    _skip_pinning()


def _complete_module(device: EagerDevice, module: ModuleType) -> None:
    called_by_torch = {
        "is_available": lambda: True,
        "is_initialized": lambda: device.started,
        "device_count": lambda: len(device.indices()),
        "current_device": lambda: device.current_index,
        "device": lambda index: nullcontext(),
        "manual_seed_all": device.manual_seed,
        "get_rng_state": lambda index=None: device.get_rng_state(),
        "set_rng_state": lambda state, index=None: device.set_rng_state(state),
        "get_amp_supported_dtype": lambda: [torch.bfloat16, torch.float16],
        "_is_in_bad_fork": lambda: False,
        "_initialized": False,
    }
    for name, default in called_by_torch.items():
        vars(module).setdefault(name, default)


def _support_storages(device: EagerDevice) -> None:
    """`deepcopy` and `torch.load` allocate storages without a tensor, which needs an allocator written in C++."""

    def copy_to(storage: torch.UntypedStorage, target: torch.device) -> torch.UntypedStorage:
        content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return content.to(target, copy=True).untyped_storage()

    def restore(storage: Any, location: str) -> torch.UntypedStorage | None:
        return copy_to(storage, torch.device(location)) if location.partition(":")[0] == device.name else None

    def clone(storage: torch.UntypedStorage) -> Any:
        return copy_to(storage, storage.device) if storage.device.type == device.name else stock_clone(storage)

    stock_clone: Any = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = clone  # type: ignore[method-assign,assignment]
    torch.serialization.register_package(0, lambda storage: None, restore)


def _skip_pinning() -> None:
    """Pinned memory needs an allocator too. Data loaders ask for it, and so does DDP to track unused parameters."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    stock_init = ddp.__init__

    def unpinned(allocate: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return allocate(*args, **options | {"pin_memory": False})

    @functools.cache
    def fake_pinning() -> None:
        """This slows the CPU's own allocations, so it waits until a model needs it."""
        _internals.replace_cpu_kernel("empty_strided", unpinned)
        _internals.implement("is_pinned", lambda tensor, device=None: True, "CPU")

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, **options: Any) -> None:
        stock_init(self, *args, **options)
        if self.find_unused_parameters or self.static_graph:
            fake_pinning()

    ddp.__init__ = init
    _internals.implement("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")


def _answer_accelerator_calls(device: EagerDevice) -> None:
    def select(index: int) -> int:
        previous = device.current_index
        if index >= 0:
            device.check_index(index)
            device.current_index = index
        return previous

    def statistics(index: int) -> dict[str, Any]:
        counters = {"all": {"current": device.memory_allocated, "peak": device.max_memory_allocated}}
        return {"allocated_bytes": counters, "reserved_bytes": counters}

    _internals.answer_accelerator_calls(
        getDeviceIndex=lambda: device.current_index,
        setDeviceIndex=select,
        exchangeDevice=select,
        maybeExchangeDevice=select,
        synchronizeDevice=lambda index: device.start(),
        isAllocatorInitialized=lambda: device.started,
        emptyCache=lambda: None,
        emptyHostCache=lambda: None,
        getDeviceStats=statistics,
        resetAccumulatedStats=lambda index: None,
        resetPeakStats=lambda index: device.reset_peak_memory(),
        getMemoryInfo=lambda index: (device.total_memory - device.memory_allocated, device.total_memory),
    )


def add_compile_backend(name: str, on_compile: Callable[[], None]) -> None:
    stock_compile = torch.compile

    def backend(graph: torch.fx.GraphModule, example_inputs: Any, **options: Any) -> Any:
        on_compile()
        return graph.forward

    @functools.cache
    def register() -> None:
        from torch._dynamo import register_backend

        register_backend(backend, name)

    @functools.wraps(stock_compile)
    def compile_with_backend(*args: Any, **options: Any) -> Any:
        register()  # Not sooner, since importing Dynamo takes seconds.
        return stock_compile(*args, **options)

    torch.compile = compile_with_backend
