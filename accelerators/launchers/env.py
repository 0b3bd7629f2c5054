"""Plain RANK and WORLD_SIZE: Ray Train, DeepSpeed, Kubernetes pods and hand-written scripts."""

from __future__ import annotations

from accelerators.host import Host
from accelerators.launchers._variables import first_set, is_set, read_ranks
from accelerators.launchers.launcher import Launcher
from accelerators.protocol import Ranks


class Env(Launcher):
    name = "env"
    priority = 10

    def detect(self, host: Host) -> bool:
        return is_set(host, "RANK") or is_set(host, "WORLD_SIZE")

    def ranks(self, host: Host) -> Ranks:
        return read_ranks(
            host,
            self.name,
            rank="RANK",
            world_size="WORLD_SIZE",
            local_rank="LOCAL_RANK",
            local_world_size=first_set(host, "LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
            node_rank=first_set(host, "GROUP_RANK", "NODE_RANK", "CROSS_RANK"),
        )
