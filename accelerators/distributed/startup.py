"""`Device.init_process_group`, up to the point where torch may be imported."""

from __future__ import annotations

import threading
from datetime import timedelta
from typing import TYPE_CHECKING

from accelerators._ranks import get_ranks
from accelerators.errors import AcceleratorError, ArgumentError, RendezvousError
from accelerators.protocol import Ranks

if TYPE_CHECKING:
    from accelerators.base import BaseDevice
    from accelerators.distributed.group import Group

# Longer waits overflow the nanosecond clocks under torch's store.
_LONGEST = timedelta(days=3650)

_lock = threading.RLock()
_latest: Group | None = None


def live_group() -> Group | None:
    return _latest if _latest is not None and _latest._is_live() else None


def init_process_group(
    device: BaseDevice, given: Ranks | None, timeout: timedelta | float, join_timeout: timedelta | float
) -> Group:
    global _latest
    limits = _duration("timeout", timeout), _duration("join_timeout", join_timeout)
    device._activation.refuse_replay()
    with _lock:
        if group := live_group():
            _check_same(group, device, given)
            device.activate()
            return group
        ranks = given or get_ranks(host=device.host)
        setback = _import_torch(device, ranks)
        from accelerators.distributed.formation import form_group

        _latest = form_group(device, ranks, given is not None, setback, *limits)
        return _latest


def _duration(name: str, value: timedelta | float) -> timedelta:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, (int, float)) or not seconds > 0:
        raise ArgumentError(f"{name} is {value!r}, but must be a positive timedelta or number of seconds.")
    return timedelta(seconds=min(seconds, _LONGEST.total_seconds()))


def _check_same(group: Group, device: BaseDevice, given: Ranks | None) -> None:
    held = group.ranks
    if group.device is not device or (given and (given.rank, given.world_size) != (held.rank, held.world_size)):
        raise RendezvousError(
            f"This process is already rank {held.rank} of {held.world_size} in a group on {group.device.name}. "
            "Close that group first."
        )


def _import_torch(device: BaseDevice, ranks: Ranks) -> AcceleratorError | None:
    """Returns a failure that the other ranks can be told of; raises one that leaves no torch to tell them with."""
    try:
        device._activation.import_torch(ranks)
    except AcceleratorError as error:
        try:
            import torch  # noqa: F401
        except Exception:
            if ranks.local_rank is not None:
                # A vendor's autoload fails on a bad placement, and the plugin explains that better.
                device._activation.place(ranks)
            raise error from error.__cause__
        return error
    return None
