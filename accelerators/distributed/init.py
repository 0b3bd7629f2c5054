"""`Device.init_process_group`, up to the point where torch may be imported."""

from __future__ import annotations

import threading
from datetime import timedelta
from typing import TYPE_CHECKING, cast

from accelerators._runtime import failure_log, state
from accelerators._utils.timeouts import as_duration
from accelerators.errors import AcceleratorError, RendezvousError
from accelerators.launchers._detect import get_ranks
from accelerators.protocol import Ranks

if TYPE_CHECKING:
    from accelerators._interfaces.driver import Driver
    from accelerators._runtime.activation import Activation
    from accelerators.distributed.group import TorchGroup
    from accelerators.protocol import Group

_lock = threading.RLock()


def init_process_group(
    device: Driver,
    activation: Activation,
    given: Ranks | None,
    timeout: timedelta | float,
    join_timeout: timedelta | float,
) -> Group:
    limits = as_duration("timeout", timeout), as_duration("join_timeout", join_timeout)
    activation.refuse_replay()
    with _lock:
        if group := state.live_group():
            _check_same(group, device, given)
            device.activate()
            cast("TorchGroup", group).lend()
            return group
        ranks = given or get_ranks(host=device.host)
        failure_log.forget(ranks.rank)
        deferred_error = _import_torch(activation, ranks)
        from accelerators.distributed.bootstrap import create_default_group

        created = create_default_group(device, activation, ranks, given is not None, deferred_error, *limits)
        state.set_group(created, created.is_open)
        return created


def _check_same(group: Group, device: Driver, given: Ranks | None) -> None:
    held = group.ranks
    if group.device is not device or (given and (given.rank, given.world_size) != (held.rank, held.world_size)):
        raise RendezvousError(
            f"This process is already rank {held.rank} of {held.world_size} in a group on {group.device.name}. "
            "Close that group first."
        )


def _import_torch(activation: Activation, ranks: Ranks) -> AcceleratorError | None:
    """Return an error for the rendezvous to report to the other ranks, or raise it if torch itself cannot load."""
    try:
        activation.import_torch(ranks)
    except AcceleratorError as error:
        try:
            import torch  # noqa: F401
        except Exception:
            if ranks.local_rank is not None:
                # A vendor's autoload fails on a bad placement, and the plugin explains that better.
                activation.place(ranks)
            raise error from error.__cause__
        return error
    return None
