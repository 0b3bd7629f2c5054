"""The part of `DeviceStrategy` that is the same for the Trainer and for Fabric."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from lightning.fabric.plugins import Precision
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
from torch.nn.parallel import DistributedDataParallel

from accelerators import ArgumentError, Device, get_device
from accelerators.integrations._lightning import collectives
from accelerators.integrations._lightning.devices import require_first_devices
from accelerators.integrations._lightning.environment import JobEnvironment, RequeueingEnvironment
from accelerators.integrations._lightning.job import Job
from accelerators.integrations._lightning.precision import check_precision

T = TypeVar("T")

_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters.keys() - {"module"}


class SharedStrategy:
    """Goes before either of Lightning's two `DDPStrategy` classes in the bases."""

    cluster_environment: ClusterEnvironment | None
    _num_nodes: int
    _parallel_devices: Any
    _process_group_backend: str | None
    _job: Job

    def __init__(
        self,
        device: str | None = None,
        *,
        timeout: timedelta | float = 1800,
        join_timeout: timedelta | float = 600,
        **ddp_options: Any,
    ) -> None:
        if unknown := ddp_options.keys() - _DDP_OPTIONS:
            raise ArgumentError(
                f"DeviceStrategy has no option {', '.join(sorted(unknown))}. It takes device, timeout, join_timeout "
                "and the options of DistributedDataParallel."
            )
        if device is not None:
            get_device(device)  # A wrong name fails here. The automatic choice waits for the process that trains.
        super().__init__()
        self._device_name = device
        self._timeouts = timeout, join_timeout
        self._ddp_options = ddp_options
        self._seed: int | None = None

    @property
    def root_device(self) -> torch.device:
        return self._job.torch_device

    @property
    def distributed_sampler_kwargs(self) -> Any:
        return {"num_replicas": self._job.ranks.world_size, "rank": self._job.rank}

    def setup_environment(self) -> None:
        self._job.join()
        self._publish_ranks()
        self._follow_seed()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if group := self._job.group:
            group.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        group = self._job.group
        return obj if group is None else group.broadcast_object(obj, src)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        if collectives.is_subgroup(group):
            return super().all_gather(tensor, group, sync_grads)  # type: ignore[misc,no-any-return]
        return collectives.stack(self._job, tensor, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return collectives.decide(self._job, decision, unanimous=all)

    @property
    def _device(self) -> Device:
        return self._job.device

    def _attach(self, plugins: Iterable[Any]) -> None:
        """Choose the device and read the launcher, as the first step of building a Trainer or a Fabric."""
        if self._parallel_devices is not None:
            raise ArgumentError("This DeviceStrategy already holds another run's settings. Make a new one for each.")
        self._job = job = Job(get_device(self._device_name), *self._timeouts)
        self._process_group_backend = job.device.distributed_backend
        requeueing = next((plugin for plugin in plugins if isinstance(plugin, SLURMEnvironment)), None)
        on_slurm = requeueing is not None or job.ranks.launcher == "slurm"
        self.cluster_environment = RequeueingEnvironment(job, requeueing) if on_slurm else JobEnvironment(job)

    def _use_mixed_precision(self, precision: str) -> None:
        raise NotImplementedError

    def _plan(self, precision: Precision) -> None:
        """Settle the ranks, as the last step of building a Trainer or a Fabric."""
        job, indices = self._job, self._parallel_devices
        require_first_devices(job.device, indices)
        job.plan(len(indices) or job.default_processes(), self._num_nodes)
        check_precision(job, precision)
        self._publish_ranks()

    def _publish_ranks(self) -> None:
        self._parallel_devices, self._num_nodes = list(range(self._job.processes)), self._job.nodes
        rank_zero_only.rank = self._job.rank  # type: ignore[attr-defined]

    def _announce(self) -> None:
        probe, size = self._device.probe(), self._job.ranks.world_size
        details = ", ".join(filter(None, [probe.model, probe.stack, "simulated" if probe.simulated else None]))
        ranks = f"{size} ranks over {self._device.distributed_backend}" if size > 1 else "1 rank"
        rank_zero_info(f"Using {self._device.name}{f' ({details})' if details else ''}: {ranks}")

    def _replicate(self, module: torch.nn.Module) -> torch.nn.Module:
        return self._device.data_parallel(module, **self._ddp_options) if self._job.ranks.world_size > 1 else module

    def _follow_seed(self) -> None:
        """`seed_everything` does not reach every device's generator. The host's generators stay as they are."""
        seed = torch.initial_seed() % 2**32
        if "PL_GLOBAL_SEED" in os.environ and seed != self._seed:
            host = _collect_rng_states(False)
            self._device.manual_seed(seed)
            _set_rng_states(host)
            self._seed = seed
