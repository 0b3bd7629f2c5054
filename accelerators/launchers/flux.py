"""Flux's `flux run` and `flux submit`. It removes these variables for a batch script, so they prove a launch."""

from __future__ import annotations

from accelerators._interfaces.launcher import Launcher
from accelerators.host import Host
from accelerators.launchers._variables import derived_port, is_set, number, read_ranks, text
from accelerators.protocol import Ranks


class Flux(Launcher):
    name = "flux"
    priority = 32  # Above Slurm and PMI, since srun often starts the Flux instance, and Flux serves PMI.

    def detect(self, host: Host) -> bool:
        return is_set(host, "FLUX_TASK_RANK")

    def ranks(self, host: Host) -> Ranks:
        # Flux names no host and gives no local size, so only a job on one node is complete.
        on_one_node = number(host, "FLUX_JOB_NNODES") == 1
        return read_ranks(
            host,
            self.name,
            rank="FLUX_TASK_RANK",
            world_size="FLUX_JOB_SIZE",
            local_rank="FLUX_TASK_LOCAL_ID",
            local_world_size="FLUX_JOB_SIZE" if on_one_node else None,
            port=derived_port(self.job_id(host)),
        )

    def job_id(self, host: Host) -> str | None:
        return text(host, "FLUX_JOB_ID")
