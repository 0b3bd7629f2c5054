"""The `hccl` backend: torch/distributed/hccl/process_group_hccl_base.cpp and backend/helpers/collective_utils.cpp."""

from __future__ import annotations

import atexit
import os
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from accelerators.simulation.eager import StrictProcessGroup
from accelerators_hpu.simulation.habana._native import LAZY, MACHINE

_CAST = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float64)
_LAZY_COLLECTIVES = LAZY and os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES", "").lower() in ("1", "true")


class HcclGroup(StrictProcessGroup):
    backend_name = "hccl"
    device_type = "hpu"
    # The bridge passes PRODUCT on, and the collective library rejects it.
    reduce_ops = ("SUM", "MIN", "MAX", "AVG") if MACHINE.recent else ("SUM", "MIN", "MAX")
    through_float32 = _CAST if MACHINE.recent else (*_CAST, torch.float16)
    irreducible = (torch.int16,)
    missing = ("scatter",) if _LAZY_COLLECTIVES else ()  # process_group_lazy_hccl.cpp

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(store, rank, size, timeout)
        _alive[self] = store, os.getpid()

    def shutdown(self) -> None:
        """`destroy()`, a barrier on the store with no deadline.

        The vendor's runs when the last reference goes, which is at this call of torch's at the earliest.
        """
        store, owner = _alive.pop(self, (None, None))
        if store is None or owner != os.getpid():
            return
        _count_ranks(store, "HOST_BARRIER", self.size(), wait=True)
        with suppress(RuntimeError):  # `destroyHandshake` makes rank 0, which serves the store, leave last.
            _count_ranks(store, "HANDSHAKE", self.size(), wait=self.rank() == 0)

    def abort(self) -> None:
        """hccl cannot abort, so the group stays alive."""


_alive: dict[HcclGroup, tuple[dist.Store, int]] = {}


def _count_ranks(store: dist.Store, key: str, size: int, *, wait: bool) -> None:
    count = store.add(key, 1)
    complete = count + -count % size  # An earlier group may have used this key.
    while wait and count < complete:
        time.sleep(0.005)
        count = store.add(key, 0)


def _destroy_all() -> None:
    """process_group_registry.hpp, which backend/habana_device/hpu_cached_devices.cpp runs from `atexit`."""
    for group in reversed(list(_alive)):
        group.shutdown()


_destroy_all.__name__ = ""  # The vendor registers a C++ lambda.
atexit.register(_destroy_all)
