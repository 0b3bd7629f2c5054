"""The bridge's native library: the mode that it was loaded in, the card that it claims, and how it stores numbers."""

from __future__ import annotations

import os

import torch

from accelerators.simulation import claim
from accelerators.simulation.eager import EagerDevice
from accelerators_hpu.simulation._machines import MODULE_IDS, simulated_machine

MACHINE = simulated_machine()
# torch/utils/internal.py: read once, and any text but "0" is lazy.
LAZY = os.environ.get("PT_HPU_LAZY_MODE", MACHINE.lazy_mode) != "0"


def flag(name: str, default: bool) -> bool:
    """backend/synapse_helpers/env_flags.cpp, parse_env_bool."""
    text = os.environ.get(name, "").lower()
    if text not in ("", "0", "1", "false", "true"):
        raise RuntimeError(f"Environment variable {name} has the value {text!r}, which is not a boolean")
    return text in ("1", "true") if text else default


def index_of(given: int | str | torch.device | None) -> int:
    """torch/hpu/_utils.py, _get_device_index. Without an index it asks for the current device, which claims a card."""
    if isinstance(given, int):
        return given
    named = torch.device(given or "hpu")
    if named.type != "hpu":
        raise ValueError(f"Expected a hpu device, but got: {named}")
    if named.index is None:
        device.start()
    return named.index or 0


def _start() -> None:
    from torch.utils.checkpoint import DefaultDeviceType

    # common/lazy/utils.cpp and common/eager/utils.cpp. The flag is cached at its first reading.
    if not flag("PT_ENABLE_INT64_SUPPORT", default=not LAZY):
        device.narrowed[torch.int64] = torch.int32
    # habana_kernels/lazy_kernels.cpp checks the range; habana_eager/ops/copy_from.cpp only casts.
    device.range_checked = LAZY and flag("PT_HPU_ENABLE_VALID_DATA_RANGE_CHECK", default=True)
    _acquire()
    DefaultDeviceType.set_device_type("hpu")  # torch/hpu/__init__.py, _lazy_init


def _acquire() -> None:
    """backend/synapse_helpers/device.cpp, device::create. Without a module id, the visible list counts for nothing."""
    modules = sorted(MODULE_IDS)
    if "HLS_MODULE_ID" in os.environ:
        world_size = int(os.environ.get("WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)
        falls_back = "HABANA_VISIBLE_MODULES" not in os.environ and world_size <= len(modules)
        modules = [int(os.environ["HLS_MODULE_ID"]), *(modules if falls_back else ())]
    if not any(module in MODULE_IDS and claim(f"Gaudi module {module}") for module in modules):
        raise RuntimeError("synStatus=8 [Device not found] Device acquire failed.")


device = EagerDevice(
    "hpu",
    total_memory=MACHINE.memory,
    on_first_use=_start,
    narrowed={torch.float64: torch.float32},  # habana_eager/ops/copy_from.cpp, and the same in lazy mode
    refused=(torch.complex64, torch.complex128),  # "PyTorch Support Matrix" in the Gaudi documentation
)
