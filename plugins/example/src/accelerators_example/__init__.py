"""A device plugin to copy: each rank gets one CPU core to itself."""

from __future__ import annotations

import os
import re

from accelerators import BaseDevice, Host, Placement, Probe, Ranks, Status, hookimpl

_ONLINE = "/sys/devices/system/cpu/online"


class ExampleDevice(BaseDevice):
    name = "example"
    device_type = "cpu"
    distributed_backend = "gloo"
    priority = -10  # Below the CPU, so that installing this changes no one's automatic choice.
    capabilities = frozenset({"shard", "mesh", "split"})  # torch does the work, and the kit tests each.

    def probe(self) -> Probe:
        if cores := self._cores():
            return Probe(Status.available, count=len(cores), model="CPU core")
        return Probe(Status.no_hardware, reason=f"{_ONLINE} lists no cores")

    def place(self, ranks: Ranks) -> Placement:
        index = self.visible_index(ranks)
        return Placement("cpu", physical=str(self._cores()[index]))

    def load_runtime(self, ranks: Ranks, placement: Placement) -> None:
        import torch  # Not at the top: looking at a device must stay free.

        torch.set_num_threads(1)
        # A container or a scheduler may have narrowed this process's cores already.
        if core := {int(placement.physical or 0)} & os.sched_getaffinity(0):
            os.sched_setaffinity(0, core)

    def _cores(self) -> list[int]:
        spans = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", self.host.read(_ONLINE) or "")
        return [core for first, last in spans for core in range(int(first), int(last or first) + 1)]


@hookimpl
def accelerators_devices(host: Host) -> list[BaseDevice]:
    return [ExampleDevice(host)]
