"""MVAPICH's mpirun_rsh, and its build of Hydra."""

from __future__ import annotations

from accelerators._interfaces.launcher import Launcher
from accelerators.host import Host
from accelerators.launchers._variables import derived_port, is_set, read_ranks, text
from accelerators.launchers.hydra import Hydra
from accelerators.protocol import Ranks


class MVAPICH(Launcher):
    name = "mvapich"
    priority = 37

    def detect(self, host: Host) -> bool:
        return is_set(host, "MV2_COMM_WORLD_RANK")

    def ranks(self, host: Host) -> Ranks:
        return read_ranks(
            host,
            self.name,
            rank="MV2_COMM_WORLD_RANK",
            world_size="MV2_COMM_WORLD_SIZE",
            local_rank="MV2_COMM_WORLD_LOCAL_RANK",
            local_world_size="MV2_COMM_WORLD_LOCAL_SIZE",
            node_rank="MV2_NODE_ID",
            port=derived_port(self.job_id(host)),
        )

    def job_id(self, host: Host) -> str | None:
        return text(host, "MPIRUN_ID") or Hydra().job_id(host)
