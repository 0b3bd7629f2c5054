"""The `tpu_dist` backend, after torch_tpu/csrc/distributed/process_group_tpu.cc."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, ClassVar

import torch.distributed as dist

from accelerators.simulation.eager import StrictProcessGroup
from accelerators_tpu.simulation._slice import Member
from accelerators_tpu.simulation.native._runtime import runtime


class TPUGroup(StrictProcessGroup):
    backend_name = "tpu_dist"
    device_type = "tpu"
    reduce_ops = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
    broadcast_as_sum = True
    missing = ("reduce",)
    _world_store: ClassVar[dist.Store]
    _subgroups: ClassVar[int] = 0

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        runtime.device.start()
        assert runtime.member
        if runtime.member.processes % size:
            raise RuntimeError(f"A group of {size} does not divide the slice of {runtime.member.processes} devices")
        # Processes with different lists would each wait for peers that listen elsewhere.
        store.set(f"addresses/{rank}", own := ",".join(runtime.member.addresses))
        if any(store.get(f"addresses/{other}").decode() != own for other in range(size)):
            raise RuntimeError("The slice would never form: the ranks differ in TORCH_TPU_SLICEBUILDER_ADDRESSES")
        if not dist.is_initialized():
            TPUGroup._world_store, TPUGroup._subgroups = store, 0
        elif size < runtime.member.processes:
            self._gather_all_subgroups(runtime.member, size)
        super().__init__(store, rank, size, timeout)

    @staticmethod
    def _gather_all_subgroups(member: Member, size: int) -> None:
        """Creating a subgroup is an all-reduce over the whole slice, of a tensor whose shape holds the group's size."""
        TPUGroup._subgroups += 1
        keys = [f"subgroup/{TPUGroup._subgroups}/{task}" for task in range(member.processes)]
        TPUGroup._world_store.set(keys[member.task], str(size))
        if len(sizes := {int(TPUGroup._world_store.get(key)) for key in keys}) > 1:
            raise RuntimeError(f"GatherAllSubgroups would never return: the ranks create groups of {sorted(sizes)}")

    def barrier(self, opts: Any = None) -> Any:
        if list(getattr(opts, "device_ids", ())) not in ([], [0]):
            raise RuntimeError(f"barrier takes no device_ids but [0], got {opts.device_ids}")
        return super().barrier(opts)
