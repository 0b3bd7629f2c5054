"""Open MPI's mpirun."""

from __future__ import annotations

from accelerators._interfaces.launcher import Launcher
from accelerators.host import Host
from accelerators.launchers._variables import derived_port, first_set, is_set, read_ranks, text
from accelerators.protocol import Ranks


class OpenMPI(Launcher):
    name = "openmpi"
    priority = 40

    def detect(self, host: Host) -> bool:
        return is_set(host, "OMPI_COMM_WORLD_RANK")

    def ranks(self, host: Host) -> Ranks:
        # OMPI_COMM_WORLD_NODE_RANK is no node index: it counts the processes on one node.
        return read_ranks(
            host,
            self.name,
            rank="OMPI_COMM_WORLD_RANK",
            world_size="OMPI_COMM_WORLD_SIZE",
            local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
            local_world_size="OMPI_COMM_WORLD_LOCAL_SIZE",
            port=derived_port(self.job_id(host)),
        )

    def job_id(self, host: Host) -> str | None:
        return text(host, first_set(host, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"))
