"""HPE Cray's PALS: mpiexec and aprun on Cray EX machines."""

from __future__ import annotations

from accelerators._interfaces.launcher import Launcher
from accelerators.host import Host
from accelerators.launchers._variables import derived_port, first_set, hosts_in, is_set, read_ranks, text
from accelerators.protocol import Ranks


class PALS(Launcher):
    name = "pals"
    priority = 20  # Below Slurm, whose cray_shasta plugin imitates it.

    def detect(self, host: Host) -> bool:
        return is_set(host, "PALS_RANKID")

    def ranks(self, host: Host) -> Ranks:
        nodes = hosts_in(host, "PBS_NODEFILE")
        local_size = first_set(host, "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE")
        # Some sites export no size. Nodes times local size would be a guess, since a launch need not fill the job.
        sizes = ("PMI_SIZE", local_size) if len(set(nodes)) == 1 else ("PMI_SIZE",)
        return read_ranks(
            host,
            self.name,
            rank="PALS_RANKID",
            world_size=next((name for name in sizes if is_set(host, name)), "WORLD_SIZE"),
            local_rank=first_set(host, "PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"),
            local_world_size=local_size,
            node_rank="PALS_NODEID",
            address=nodes[0] if nodes else None,
            port=derived_port(self.job_id(host) or text(host, "PBS_JOBID")),
        )

    def job_id(self, host: Host) -> str | None:
        return text(host, "PALS_APID")
