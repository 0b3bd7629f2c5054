"""The `tpu_dist` backend, after torch_tpu/csrc/distributed/process_group_tpu.cc."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from accelerators.simulation.eager import StrictProcessGroup
from accelerators_tpu.simulation.native._runtime import runtime


class TPUGroup(StrictProcessGroup):
    backend_name = "tpu_dist"
    device_type = "tpu"
    reduce_ops = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
    broadcast_as_sum = True
    missing = ("reduce",)

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        runtime.device.start()
        assert runtime.member
        if runtime.member.processes % size:
            raise RuntimeError(f"A group of {size} does not divide the slice of {runtime.member.processes} devices")
        # Processes with different lists would each wait for peers that listen elsewhere.
        store.set(f"addresses/{rank}", own := ",".join(runtime.member.addresses))
        if any(store.get(f"addresses/{other}").decode() != own for other in range(size)):
            raise RuntimeError("The slice would never form: the ranks differ in TORCH_TPU_SLICEBUILDER_ADDRESSES")
        super().__init__(store, rank, size, timeout)

    def barrier(self, opts: Any = None) -> Any:
        if list(getattr(opts, "device_ids", ())) not in ([], [0]):
            raise RuntimeError(f"barrier takes no device_ids but [0], got {opts.device_ids}")
        return super().barrier(opts)
