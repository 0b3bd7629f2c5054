"""torchrun, and what runs or imitates it: `accelerators run`, `accelerate launch`, Ray's TorchXLAConfig."""

from __future__ import annotations

from accelerators._interfaces.launcher import Launcher
from accelerators.host import Host
from accelerators.launchers._variables import is_set, read_ranks, text
from accelerators.protocol import Ranks


class Torchrun(Launcher):
    name = "torchrun"
    priority = 90

    def detect(self, host: Host) -> bool:
        return is_set(host, "TORCHELASTIC_RUN_ID")

    def ranks(self, host: Host) -> Ranks:
        return read_ranks(
            host,
            self.name,
            rank="RANK",
            world_size="WORLD_SIZE",
            local_rank="LOCAL_RANK",
            local_world_size="LOCAL_WORLD_SIZE",
            node_rank="GROUP_RANK",
        )

    def job_id(self, host: Host) -> str | None:
        run_id = text(host, "TORCHELASTIC_RUN_ID")
        return None if run_id == "none" else run_id  # The default, unless torchrun also picks the port.
