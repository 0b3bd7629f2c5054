"""`torch_xla.launch` and `xmp.spawn`, which export none of torchrun's variables."""

from __future__ import annotations

from accelerators.host import Host
from accelerators.launchers._nesting import AmbiguousLauncher
from accelerators.launchers._variables import is_set, number, read_ranks, text
from accelerators.protocol import Ranks

_PORT = 12355  # torch_xla's own default.


class TorchXLA(AmbiguousLauncher):
    name = "torch_xla"
    priority = 80

    def detect(self, host: Host) -> bool:
        return is_set(host, "PJRT_LOCAL_PROCESS_RANK")

    def claimed_size(self, host: Host) -> int | None:
        return len(_processes(host)) or number(host, "PJRT_LOCAL_PROCESS_COUNT")

    def ranks(self, host: Host) -> Ranks:
        processes = _processes(host)
        task, per_host = number(host, "CLOUD_TPU_TASK_ID"), number(host, "PJRT_LOCAL_PROCESS_COUNT")
        return read_ranks(
            host,
            self.name,
            rank="CLOUD_TPU_TASK_ID" if processes else "PJRT_LOCAL_PROCESS_RANK",
            world_size=len(processes) or "PJRT_LOCAL_PROCESS_COUNT",
            local_rank="PJRT_LOCAL_PROCESS_RANK",
            local_world_size="PJRT_LOCAL_PROCESS_COUNT",
            node_rank=task // per_host if processes and task is not None and per_host else None,
            address=processes[0].rpartition(":")[0] or None if processes else None,
            port=_PORT,
        )


def _processes(host: Host) -> list[str]:
    """Every process's "host:port", which torch_xla lists on the one runtime where its spawning spans hosts."""
    addresses = text(host, "TPU_PROCESS_ADDRESSES")
    return addresses.split(",") if addresses and is_set(host, "CLOUD_TPU_TASK_ID") else []
