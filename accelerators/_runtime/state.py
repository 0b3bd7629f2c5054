"""The device and the group that this process uses. Only activation and `init_process_group()` write here."""

from __future__ import annotations

import sys
from collections.abc import Callable

from accelerators.protocol import Device, Group


class _State:
    def __init__(self) -> None:
        self.device: Device | None = None
        self.group: Group | None = None
        self.group_is_open: Callable[[], bool] = lambda: False


_state = _State()


def set_device(device: Device) -> None:
    _state.device = device


def set_group(group: Group, is_open: Callable[[], bool]) -> None:
    _state.group, _state.group_is_open = group, is_open


def live_group() -> Group | None:
    """The group of the whole job, while it is open in this process."""
    return _state.group if _state.group_is_open() else None


def latest_group() -> Group | None:
    """The same, even if it has been closed."""
    return _state.group


def current_device() -> Device | None:
    """The open group's device, or else the one that was activated last."""
    return group.device if (group := live_group()) else _state.device


def default_group_exists() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and bool(dist.is_available() and dist.is_initialized())
