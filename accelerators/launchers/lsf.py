"""LSF's jsrun."""

from __future__ import annotations

from accelerators._interfaces.launcher import Launcher
from accelerators.host import Host
from accelerators.launchers._variables import derived_port, hosts_in, is_set, number, read_ranks, text
from accelerators.protocol import Ranks


class LSF(Launcher):
    name = "lsf"
    priority = 45  # Above Open MPI, whose variables jsrun may export too, and which names no host.

    def detect(self, host: Host) -> bool:
        return is_set(host, "JSM_NAMESPACE_RANK") or is_set(host, "JSM_NAMESPACE_SIZE")

    def ranks(self, host: Host) -> Ranks:
        # The first line is the launch node, which runs no rank.
        nodes = list(dict.fromkeys(hosts_in(host, "LSB_DJOB_RANKFILE")[1:]))
        short_names = [node.partition(".")[0] for node in nodes]
        here = (host.read("/proc/sys/kernel/hostname") or "").strip().partition(".")[0]
        # The file lists the job's nodes, of which a launch may use just one.
        spans_nodes = number(host, "JSM_NAMESPACE_SIZE") not in (1, number(host, "JSM_NAMESPACE_LOCAL_SIZE"))
        return read_ranks(
            host,
            self.name,
            rank="JSM_NAMESPACE_RANK",
            world_size="JSM_NAMESPACE_SIZE",
            local_rank="JSM_NAMESPACE_LOCAL_RANK",
            local_world_size="JSM_NAMESPACE_LOCAL_SIZE",
            node_rank=short_names.index(here) if spans_nodes and here in short_names else None,
            address=nodes[0] if nodes else None,
            port=derived_port(self.job_id(host)),
        )

    def job_id(self, host: Host) -> str | None:
        # The namespace tells one jsrun of a job from another.
        return ".".join(filter(None, (text(host, "LSB_JOBID"), text(host, "PMIX_NAMESPACE")))) or None
