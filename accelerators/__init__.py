"""One PyTorch script for every accelerator: the right device and the right numbers, or an early error.

Importing this package imports neither torch nor any vendor's code.
"""

from typing import TYPE_CHECKING

from accelerators._plugins import register
from accelerators._ranks import get_ranks
from accelerators.base import BaseDevice
from accelerators.dtypes import DTypePolicy
from accelerators.errors import (
    AcceleratorError,
    ArgumentError,
    CheckpointError,
    CollectiveError,
    DeviceUnavailableError,
    DTypeError,
    FallbackWarning,
    LauncherError,
    PlacementError,
    PluginError,
    RendezvousError,
    SnapshotError,
    UnknownDeviceError,
)
from accelerators.hookspecs import hookimpl
from accelerators.host import Host
from accelerators.launchers.launcher import Launcher
from accelerators.protocol import Device, Memory, Peer, Placement, Precompiles, Probe, Ranks, Status
from accelerators.registry import get_device, list_devices

__all__ = [
    "AcceleratorError",
    "ArgumentError",
    "BaseDevice",
    "CheckpointError",
    "CollectiveError",
    "DTypeError",
    "DTypePolicy",
    "Device",
    "DeviceUnavailableError",
    "FallbackWarning",
    "Group",
    "Host",
    "Launcher",
    "LauncherError",
    "Memory",
    "Peer",
    "Placement",
    "PlacementError",
    "PluginError",
    "Precompiles",
    "Preset",
    "Probe",
    "Ranks",
    "RendezvousError",
    "SnapshotError",
    "Status",
    "UnknownDeviceError",
    "XLADevice",
    "get_device",
    "get_ranks",
    "hookimpl",
    "list_devices",
    "load_checkpoint",
    "register",
    "save_checkpoint",
]

if TYPE_CHECKING:
    from accelerators.checkpoint import load_checkpoint, save_checkpoint
    from accelerators.distributed.group import Group
    from accelerators.simulation import Preset
    from accelerators.xla import XLADevice
else:
    _LAZY = {
        "Group": "distributed.group",
        "Preset": "simulation",
        "XLADevice": "xla",
        "load_checkpoint": "checkpoint",
        "save_checkpoint": "checkpoint",
    }

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__():
        return sorted({*globals(), *_LAZY})
