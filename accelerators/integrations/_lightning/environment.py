"""The job's ranks, in the form in which Lightning reads them."""

from __future__ import annotations

import signal

from .job import Job
from .upstream import fabric


class JobEnvironment(fabric.plugins.ClusterEnvironment):
    def __init__(self, job: Job) -> None:
        self._job = job

    @staticmethod
    def detect() -> bool:
        return True

    @property
    def creates_processes_externally(self) -> bool:
        return not self._job.spawns

    @property
    def main_address(self) -> str:
        return self._job.ranks.master_addr or "127.0.0.1"

    @property
    def main_port(self) -> int:
        return self._job.ranks.master_port or 0

    def world_size(self) -> int:
        return self._job.ranks.world_size

    def global_rank(self) -> int:
        return self._job.rank

    def local_rank(self) -> int:
        return self._job.ranks.local_rank or 0

    def node_rank(self) -> int:
        return self._job.ranks.node_rank or 0

    def set_world_size(self, size: int) -> None:
        """Ignored: the size is the job's, not Lightning's product of nodes and devices."""

    def set_global_rank(self, rank: int) -> None:
        """Ignored: the rank is the job's, not the one that Lightning computes from the node and local rank."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Lightning's launcher calls this just before it starts the other processes."""
        self._job.prepare_to_spawn()


class RequeueingEnvironment(JobEnvironment, fabric.plugins.environments.slurm.SLURMEnvironment):
    """The Trainer saves and requeues a Slurm job that runs out of time only if it finds this type."""

    def __init__(self, job: Job, settings: fabric.plugins.environments.slurm.SLURMEnvironment | None) -> None:
        super().__init__(job)
        self.auto_requeue = settings.auto_requeue if settings else True
        self.requeue_signal = settings.requeue_signal if settings else signal.SIGUSR1
