"""Any other launcher that speaks PMI or PMIx, so that its ranks are never taken for single processes."""

from __future__ import annotations

from accelerators._interfaces.launcher import Launcher
from accelerators.host import Host
from accelerators.launchers._variables import derived_port, first_set, is_positive, is_set, read_ranks, text
from accelerators.protocol import Ranks


class PMI(Launcher):
    name = "pmi"
    priority = 10

    def detect(self, host: Host) -> bool:
        # A lone process that starts MPI leaves PMIX_RANK=0 to its children.
        sized = is_set(host, "PMIX_RANK", "WORLD_SIZE")
        return is_set(host, "PMI_RANK") or is_positive(host, "PMIX_RANK") or sized

    def ranks(self, host: Host) -> Ranks:
        return read_ranks(
            host,
            self.name,
            rank=first_set(host, "PMI_RANK", "PMIX_RANK"),
            world_size="PMI_SIZE" if is_set(host, "PMI_SIZE") else "WORLD_SIZE",
            local_rank="PMI_LOCAL_RANK",
            local_world_size="PMI_LOCAL_SIZE",
            port=derived_port(self.job_id(host)),
        )

    def job_id(self, host: Host) -> str | None:
        return text(host, first_set(host, "PMI_JOBID", "PMIX_NAMESPACE"))
