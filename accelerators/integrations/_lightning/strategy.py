"""The part of `DeviceStrategy` that is the same for the Trainer and for Fabric."""

from __future__ import annotations

import functools
import inspect
import os
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from accelerators import ArgumentError, Device, RendezvousError, get_device
from accelerators.integrations._batches import require_same_data
from accelerators.integrations._lightning import OurStrategy
from accelerators.integrations._sharding.options import ranks_per_batch, require_sharding, shard_options

from . import collectives, modules, sharding
from .checkpoints import DeviceCheckpointIO
from .devices import require_first_devices
from .environment import JobEnvironment, RequeueingEnvironment
from .job import Job
from .metrics import route_metrics
from .precision import check_precision
from .upstream import fabric, pl

T = TypeVar("T")

_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters.keys() - {"module"}


class SharedStrategy(OurStrategy):
    """Goes before either of Lightning's two `DDPStrategy` classes in the bases."""

    cluster_environment: fabric.plugins.ClusterEnvironment | None
    launcher: Any
    num_nodes: int
    parallel_devices: Any
    _checkpoint_io: fabric.plugins.CheckpointIO | None
    _job: Job
    _shard: dict[str, Any] | None = None

    def __init__(
        self,
        device: str | None = None,
        *,
        shard: bool | dict[str, Any] = False,
        timeout: timedelta | float = 1800,
        join_timeout: timedelta | float = 600,
        # Spelt out for LightningCLI, which reads this signature. None leaves the choice to the device.
        broadcast_buffers: bool | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool | None = None,
        gradient_as_bucket_view: bool | None = None,
        init_sync: bool | None = None,
        static_graph: bool | None = None,
        **ddp_options: Any,
    ) -> None:
        named = {
            "broadcast_buffers": broadcast_buffers,
            "bucket_cap_mb": bucket_cap_mb,
            "find_unused_parameters": find_unused_parameters,
            "gradient_as_bucket_view": gradient_as_bucket_view,
            "init_sync": init_sync,
            "static_graph": static_graph,
        }
        ddp_options |= {name: value for name, value in named.items() if value is not None}
        if unknown := ddp_options.keys() - _DDP_OPTIONS:
            raise ArgumentError(
                f"DeviceStrategy has no option {', '.join(sorted(unknown))}. It takes device, shard, timeout, "
                "join_timeout and the options of DistributedDataParallel."
            )
        if device is not None:
            get_device(device)  # A wrong name fails here. The automatic choice waits for the process that trains.
        super().__init__()
        self._device_name = device
        self._timeouts = timeout, join_timeout
        self._ddp_options = ddp_options
        self._shard = shard_options(shard)
        if self._shard is not None and ddp_options:
            warnings.warn(f"A sharded run has no DDP, so it ignores {', '.join(sorted(ddp_options))}.", stacklevel=2)

    @property
    def root_device(self) -> torch.device:
        return self._job.torch_device

    @property
    def process_group_backend(self) -> str | None:
        return self._device.distributed_backend if hasattr(self, "_job") else None

    @property
    def distributed_sampler_kwargs(self) -> Any:
        ranks = self._data_ranks
        return {"num_replicas": len(ranks), "rank": ranks.index(self._job.rank)}

    @property
    def checkpoint_io(self) -> fabric.plugins.CheckpointIO:
        # Every rank of a sharded run opens the whole file, and a host may not have room for that many copies.
        own = DeviceCheckpointIO(self._device, mmap=self._shard is not None)
        if self._checkpoint_io is None:
            self._checkpoint_io = own
        elif isinstance(self._checkpoint_io, pl.plugins.AsyncCheckpointIO):
            self._checkpoint_io.checkpoint_io = own  # Ignored if it has one.
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: fabric.plugins.CheckpointIO) -> None:
        self._checkpoint_io = io

    def setup_environment(self) -> None:
        self._job.join()
        self._publish_ranks()
        if group := self._job.group:
            route_metrics(group, self._data_ranks)

    def process_dataloader(self, dataloader: Any) -> Any:
        """`seed_everything(workers=True)` seeds workers by rank, but ranks that share a batch must augment it alike."""
        seed_worker, given = fabric.utilities.seed.pl_worker_init_function, getattr(dataloader, "worker_init_fn", False)
        is_lightnings = given is None or getattr(given, "func", None) is seed_worker
        if self._ranks_per_batch > 1 and is_lightnings and os.environ.get("PL_SEED_WORKERS") == "1":
            dataloader.worker_init_fn = functools.partial(seed_worker, rank=self._job.rank // self._ranks_per_batch)
        return dataloader

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if group := self._job.group:
            group.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        group = self._job.group
        return obj if group is None else group.broadcast_object(obj, src)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return collectives.gather(self._job, tensor, group, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        group = self._job.group
        return decision if group is None else bool(group.all_reduce(int(decision), "min" if all else "max"))

    @property
    def _device(self) -> Device:
        return self._job.device

    @property
    def _ranks_per_batch(self) -> int:
        return ranks_per_batch(self._shard, self._job.ranks.world_size)

    @property
    def _data_ranks(self) -> list[int]:
        """One rank for each share of the data, among them this one. Every other rank repeats one of their batches."""
        if (mesh := (self._shard or {}).get("mesh")) is not None:
            return list(mesh.mesh.flatten().tolist())
        together = self._ranks_per_batch
        return list(range(self._job.rank % together, self._job.ranks.world_size, together))

    def _require_same_data(self, dataloader: Any) -> None:
        """For a loader that is about to get a `DistributedSampler`."""
        if group := self._job.group:
            require_same_data(group, dataloader, "pass use_distributed_sampler=False")

    def _attach(self, plugins: Iterable[Any]) -> None:
        """Choose the device and read the launcher, as the first step of building a Trainer or a Fabric."""
        if self.parallel_devices is not None:
            raise ArgumentError("This DeviceStrategy already holds another run's settings. Make a new one for each.")
        self._job = job = Job(get_device(self._device_name), *self._timeouts)
        slurm = fabric.plugins.environments.slurm.SLURMEnvironment
        requeueing = next((plugin for plugin in plugins if isinstance(plugin, slurm)), None)
        on_slurm = requeueing is not None or job.ranks.launcher == "slurm"
        self.cluster_environment = RequeueingEnvironment(job, requeueing) if on_slurm else JobEnvironment(job)

    def _use_mixed_precision(self, precision: str) -> None:
        raise NotImplementedError

    def _plan(self, precision: fabric.plugins.Precision) -> None:
        """Settle the ranks, as the last step of building a Trainer or a Fabric."""
        job, indices = self._job, self.parallel_devices
        require_first_devices(job.device, indices)
        job.plan(len(indices) or job.default_processes(), self.num_nodes)
        check_precision(job, precision)
        ranks_per_batch(self._shard, job.ranks.world_size)
        if self._shard is not None and job.ranks.world_size > 1:
            require_sharding(job.device)
        self._publish_ranks()

    def _publish_ranks(self) -> None:
        self.parallel_devices, self.num_nodes = list(range(self._job.processes)), self._job.nodes
        pl.utilities.rank_zero_only.rank = self._job.rank  # type: ignore[attr-defined]

    def _announce(self) -> None:
        probe, size = self._device.probe(), self._job.ranks.world_size
        details = ", ".join(filter(None, [probe.model, probe.stack, "simulated" if probe.simulated else None]))
        ranks = f"{size} ranks over {self._device.distributed_backend}" if size > 1 else "1 rank"
        pl.utilities.rank_zero_info(f"Using {self._device.name}{f' ({details})' if details else ''}: {ranks}")

    def _start_early(self) -> None:
        """Make the device ready for tensors before the run has started. Where that takes all ranks, join them."""
        job = self._job
        if job.spawns:  # The other ranks would inherit the variables that this one's runtime sets.
            self.launcher.launch(job.join)
        elif not job.joined:
            try:
                job.device.activate()
            except RendezvousError:
                job.join()
        self._publish_ranks()

    def _init_for_sharding(self, empty_init: bool | None) -> AbstractContextManager[Any]:
        """Build on the CPU, since the module may not fit on the device; or on `meta`, if `weights` will fill it."""
        has_weights = self._shard is not None and self._shard.get("weights") is not None
        empty = has_weights if empty_init is None else empty_init
        return modules.parameters_on_meta() if empty else torch.device("cpu")

    def _replicate(self, module: torch.nn.Module) -> torch.nn.Module:
        if self._job.ranks.world_size == 1:
            return module
        sharding.refuse_own_sharding(module)
        return self._device.data_parallel(module, **self._ddp_options)
