"""Stands in for `habana_frameworks.torch.hpu`, which is also `torch.hpu`: torch/hpu/__init__.py and memory.py.

Like the vendor's, it has no `empty_cache`, and most of its functions claim a card.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerators_hpu.simulation import _machines
from accelerators_hpu.simulation.habana import _native

metrics = importlib.import_module("habana_frameworks.torch.hpu.metrics")
random = importlib.import_module("habana_frameworks.torch.hpu.random")
get_rng_state, get_rng_state_all = random.get_rng_state, random.get_rng_state_all
set_rng_state, set_rng_state_all = random.set_rng_state, random.set_rng_state_all
manual_seed, manual_seed_all = random.manual_seed, random.manual_seed_all
if _native.MACHINE.recent:
    set_rng_ctx, unset_rng_ctx = random.set_rng_ctx, random.unset_rng_ctx

# torch/hpu/streams.py and events.py. Making a stream claims a card.
_streams = _native.device.streams
Stream, Event, stream, set_stream = _streams.Stream, _streams.Event, _streams.stream, _streams.set_stream
current_stream, default_stream = _streams.current_stream, _streams.default_stream


def init() -> None:
    _native.device.start()


def is_initialized() -> bool:
    return _native.device.started


def is_available() -> bool:
    return True


def is_bf16_supported() -> bool:
    return True


def device_count() -> int:
    """The cards that are present, whether or not they are free or in HABANA_VISIBLE_MODULES."""
    return len(_machines.MODULE_IDS)


def current_device() -> int:
    init()
    return 0


def synchronize() -> None:
    init()


def set_device(device: Any) -> None:
    """It only writes the module id, and one that is already set wins."""
    index = _native.index_of(device)
    available = [int(entry) for entry in os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")]
    if index not in available and index > len(available):
        raise AssertionError(f"Trying to open device with idx={index} when only {available} are available")
    if current := os.environ.get("HLS_MODULE_ID"):
        if int(current) not in available:
            raise IndexError("list index out of range")  # The vendor's search runs off the end of the list.
    else:
        os.environ["HLS_MODULE_ID"] = str(available[index])


@contextmanager
def device(device: Any) -> Iterator[None]:
    index, module = _native.index_of(device), int(os.environ.get("HLS_MODULE_ID") or -1)
    if index not in (0, module):
        raise AssertionError(f"Requested device_id={index} is different from env_device_id={module}")
    if module != -1:
        set_device(module)
    yield


def get_device_name(device: Any = None) -> str:
    _claim_for(device)
    return _native.MACHINE.chip


def get_device_capability(device: Any = None) -> str:
    """The driver's version, not a pair of numbers."""
    _claim_for(device)
    return _native.MACHINE.release.rpartition(".")[0]


def get_device_properties(device: Any = None) -> str:
    """Text, so there is no `total_memory` to read."""
    _claim_for(device)
    return f"(dramSize={_native.MACHINE.memory})"


def memory_stats(device: Any = None) -> dict[str, int]:
    _claim_for(device)
    card = _native.device
    return {"Limit": card.total_memory, "InUse": card.memory_allocated, "MaxInUse": card.max_memory_allocated}


def memory_allocated(device: Any = None) -> int:
    return memory_stats(device)["InUse"]


def max_memory_allocated(device: Any = None) -> int:
    return memory_stats(device)["MaxInUse"]


def memory_reserved(device: Any = None) -> int:
    """The bridge reserves the whole card."""
    return memory_stats(device)["Limit"]


def max_memory_reserved(device: Any = None) -> int:
    return memory_reserved(device)


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return memory_reserved(device) - memory_allocated(device), memory_reserved(device)


def reset_peak_memory_stats(device: Any = None) -> None:
    _claim_for(device)
    _native.device.reset_peak_memory()


def _claim_for(device: Any) -> None:
    init()
    if not 0 <= _native.index_of(device) < device_count():
        raise AssertionError("Invalid device id")
