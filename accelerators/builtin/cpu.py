"""The host's own processor."""

from __future__ import annotations

from accelerators.builtin._device import BuiltinDevice
from accelerators.protocol import Memory, Placement, Probe, Ranks, Status


class CPUDevice(BuiltinDevice):
    name = device_type = "cpu"
    distributed_backend = "gloo"
    priority = 0

    def probe(self) -> Probe:
        return Probe(Status.available, count=1, model=self.host.machine)

    def place(self, ranks: Ranks) -> Placement:
        return Placement("cpu")

    def memory(self) -> Memory:
        self.activate()
        return Memory(
            used=self._bytes("/proc/self/status", "VmRSS"),
            peak=self._bytes("/proc/self/status", "VmHWM"),
            total=self._bytes("/proc/meminfo", "MemTotal"),
        )

    def _bytes(self, path: str, key: str) -> int | None:
        for line in (self.host.read(path) or "").splitlines():
            if line.startswith(f"{key}:"):
                return int(line.split()[1]) * 1024
        return None
