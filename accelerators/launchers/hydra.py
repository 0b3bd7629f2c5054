"""Hydra, the mpiexec of MPICH and Intel MPI."""

from __future__ import annotations

from itertools import pairwise

from accelerators._interfaces.launcher import Launcher
from accelerators.host import Host
from accelerators.launchers._process_tree import ancestor_arguments
from accelerators.launchers._variables import derived_port, first_set, is_set, read_ranks, text
from accelerators.protocol import Ranks


class Hydra(Launcher):
    name = "hydra"
    priority = 34

    def detect(self, host: Host) -> bool:
        if not is_set(host, "MPI_LOCALRANKID"):
            return False
        # Wrappers under other launchers export the local rank alone, for oneCCL.
        under_another = is_set(host, "PALS_RANKID") or is_set(host, "SLURM_STEP_ID")
        return is_set(host, "PMI_RANK") or is_set(host, "PMI_ID") or not under_another

    def ranks(self, host: Host) -> Ranks:
        # With -pmi-port, Hydra gives PMI_ID and no size, which the user must then export.
        return read_ranks(
            host,
            self.name,
            rank=first_set(host, "PMI_RANK", "PMI_ID"),
            world_size="WORLD_SIZE" if first_set(host, "PMI_SIZE", "PMI_ID") == "PMI_ID" else "PMI_SIZE",
            local_rank="MPI_LOCALRANKID",
            local_world_size="MPI_LOCALNRANKS",
            port=derived_port(self.job_id(host)),
        )

    def job_id(self, host: Host) -> str | None:
        if intels := text(host, "I_MPI_HYDRA_UUID"):
            return intels
        # MPICH exports no id. But each node's proxy is told where mpiexec listens, which no concurrent run shares.
        arguments = ancestor_arguments(host, "hydra_pmi_proxy")
        return dict(pairwise(arguments)).get("--control-port")
