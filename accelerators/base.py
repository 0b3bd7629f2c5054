"""`BaseDevice`: the defaults that a plugin inherits."""

from __future__ import annotations

import dataclasses
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from accelerators._interfaces.driver import require_available
from accelerators._runtime.activation import Activation
from accelerators._runtime.job_group import job_group
from accelerators._runtime.progress import progress
from accelerators._runtime.state import default_group_exists
from accelerators._utils.messages import describe
from accelerators._utils.parsing import is_whole
from accelerators.dtypes import DTypePolicy
from accelerators.errors import ArgumentError, PlacementError, RendezvousError
from accelerators.host import Host
from accelerators.protocol import Counters, Group, Loader, Memory, Peer, Placement, Probe, Ranks, Status

if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from datetime import timedelta
    from os import PathLike
    from pathlib import Path

    import torch
    from torch.distributed.device_mesh import DeviceMesh
    from torch.utils.data import DataLoader

    from accelerators._ops.transfer import Transfer
    from accelerators.distributed.fsdp import Engine
    from accelerators.protocol._parallel import Blocks, ParallelModule

T = TypeVar("T")
M = TypeVar("M", bound="torch.nn.Module")

_NO_QUIRKS = DTypePolicy()


class BaseDevice(ABC):
    """An eager device that torch has a module for. `Device` documents the members that they share.

    A subclass gives `name`, `device_type`, `distributed_backend` and `probe`. It sees the machine only through
    `self.host`, and imports torch and vendor code only inside the methods that run at or after activation.
    """

    priority: int = 100
    """The available device of highest priority is the automatic choice. The CPU has 0, other built-ins under 100."""
    visibility_variable: str | None = None
    """The variable with which users pick devices, for error messages."""
    group_first: bool = False
    """Whether, in a job of several ranks, the runtime can start only inside `init_process_group()`."""
    async_copies: bool = True
    """Whether a copy from the host is safe without blocking."""
    pins_batches: bool = True
    """Whether the loader pins a batch before it copies it on a side stream."""
    one_graph: bool = False
    """Whether all ranks must run the same graph, so that their batches need equal shapes."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._activation = Activation(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not getattr(cls.probe, "__isabstractmethod__", False) and not hasattr(cls.probe, "_accelerators_guarded"):
            cls.probe = _guard(cls.probe)  # type: ignore[method-assign,assignment]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        # Found by name, because the registry imports this module.
        return pkgutil.resolve_name("accelerators.registry:_unpickle"), (self.name,)

    # Deciding: free of side effects.

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def device_type(self) -> str: ...

    @property
    @abstractmethod
    def distributed_backend(self) -> str: ...

    @abstractmethod
    def probe(self) -> Probe: ...

    @property
    def dtypes(self) -> DTypePolicy:
        return _NO_QUIRKS

    @property
    def static_shapes(self) -> bool:
        return False

    @property
    def dry_run(self) -> bool:
        return False

    @property
    def capabilities(self) -> frozenset[str]:
        return frozenset()

    @property
    def peak_flops(self) -> float | None:
        return None

    @property
    def independent_groups(self) -> bool:
        """Whether the sibling groups of a split or a mesh axis may run different collectives."""
        return True

    def remedy_for(self, capability: str) -> str | None:
        """What would give this device a capability that it lacks, as the last sentence of the error."""
        return None

    def check_groups(self, groups: Sequence[Sequence[int]], ranks: Ranks) -> None:  # noqa: B027
        """Raise `UnsupportedError` if the wiring cannot form these groups. Called before any of them is made.

        Args:
            groups: All siblings of one split or mesh axis. Together they hold each of the backend's ranks once.
            ranks: This process's place in the job.
        """

    def can_all_to_all(self, ranks: Sequence[int]) -> bool:
        """Whether the backend has an all-to-all for a group of these ranks. Without one, the library gathers."""
        return "context" in self.capabilities

    def is_available(self) -> bool:
        return self.probe().status is Status.available

    def place(self, ranks: Ranks) -> Placement:
        index = self.visible_index(ranks)
        return Placement(f"{self.device_type}:{index}", physical=str(index))

    def visible_index(self, ranks: Ranks) -> int:
        """Which of the visible devices a rank gets: the only one if it is shown one, else its local rank's."""
        count = require_available(self).count
        if count == 1:
            return 0
        if ranks.local_rank is None:
            raise PlacementError(
                f"The launcher ({ranks.launcher}) gives rank {ranks.rank} no local rank, so its {self.name} device is "
                "unknown. Set LOCAL_RANK, or call init_process_group() first, which works it out."
            )
        needed = ranks.local_world_size or ranks.local_rank + 1
        if count is not None and needed > count:
            variable = self.visibility_variable
            mask = self.host.env.get(variable) if variable else None
            raise PlacementError(
                f"{needed} ranks on this host need a {self.name} device each, but {count} are visible. "
                f"Start at most {count} per host" + (f", or widen {variable}={mask!r}." if mask else ".")
            )
        return ranks.local_rank

    # Override points, in the order in which init_process_group() calls them.

    def import_env(self, ranks: Ranks) -> Mapping[str, str]:
        """Variables to set before torch is imported, if the script has not imported it yet. Ranks may be incomplete."""
        return {}

    def share(self, ranks: Ranks) -> Mapping[str, Any]:
        """JSON values that this rank brings to the rendezvous, for `agree`."""
        return {}

    def agree(self, peers: Sequence[Peer]) -> Mapping[str, str]:
        """Variables that every rank sets before its runtime starts. Called on one rank, with all in rank order."""
        return {}

    def load_runtime(self, ranks: Ranks, placement: Placement) -> None:
        """Import the vendor's stack, take the device, and raise unless it really is that hardware. Called once."""
        if not self._call_torch("is_available", default=True):
            raise RuntimeError(f"torch.{self.device_type}.is_available() is false")
        self.bind_thread(placement)

    def start_backend(self, store: torch.distributed.Store, ranks: Ranks, timeout: timedelta) -> None:
        """Start torch.distributed's default group on that store."""
        import torch.distributed as dist

        from accelerators.distributed.transport.communicator import connect_gloo

        def start() -> None:
            dist.init_process_group(
                self.distributed_backend, store=store, rank=ranks.rank, world_size=ranks.world_size, timeout=timeout
            )

        # A vendor's backend must start on this thread, which has the device.
        if self.distributed_backend == "gloo":
            connect_gloo(start, timeout)
        else:
            start()

    def bind_thread(self, placement: Placement) -> None:
        """Make the device the calling thread's current one."""
        import torch

        if (index := torch.device(placement.device).index) is not None:
            self._call_torch("set_device", index)

    def new_group(self, groups: Sequence[Sequence[int]], timeout: timedelta) -> torch.distributed.ProcessGroup:
        """Create all these sibling groups, and return the one that holds this rank. Every rank of the job calls it."""
        import torch.distributed as dist

        # Looked up now, because a vendor's import can replace it with one that records the siblings.
        made = [dist.new_group(list(members), timeout=timeout) for members in groups]
        own = next(index for index, members in enumerate(groups) if dist.get_rank() in members)
        return cast("dist.ProcessGroup", made[own])

    def mesh_order(self, shape: Sequence[int]) -> Sequence[int] | None:
        """The backend's ranks in the order in which they should fill a mesh of the whole job. None is rank order."""
        return None

    def all_to_all(self, flat: torch.Tensor, group: torch.distributed.ProcessGroup) -> torch.Tensor:
        """Send each rank of the group its equal part of a flat tensor, and return the parts that arrive."""
        import torch

        received = torch.empty_like(flat)
        torch.distributed.all_to_all_single(received, flat, group=group)
        return received

    def shard_engine(self) -> Engine:
        """How this stack shards a module. The default serves an eager device with `all_gather` and `reduce_scatter`."""
        from accelerators.distributed.fsdp import eager_engine

        return eager_engine

    def stop_backend(self, *, failed: bool) -> None:
        """Destroy the default group. After a failure the other ranks may never answer."""
        import torch.distributed as dist

        dist.destroy_process_group()

    def get_generator_state(self) -> Any:
        """The state of the device's own random generator: a CPU tensor, a number, or None if it has none."""
        return self._call_torch("get_rng_state")

    def set_generator_state(self, state: Any) -> None:
        """Restore what `get_generator_state` returned."""
        self._call_torch("set_rng_state", state)

    def profiler(self, folder: Path) -> AbstractContextManager[object]:
        """The stack's profiler, not yet started, which writes into this new, empty folder when it ends.

        The default is torch's, with the activity that is named after the device type, or else `PrivateUse1`.
        """
        from accelerators._ops.profile import torch_profiler

        return torch_profiler(self.device_type, folder)

    # Acting: the first of these activates the device.

    def activate(self, ranks: Ranks | None = None) -> None:
        self._activation.activate(ranks)

    @property
    def torch_device(self) -> torch.device:
        return self._bound()

    def init_process_group(
        self, *, ranks: Ranks | None = None, timeout: timedelta | float = 1800, join_timeout: timedelta | float = 600
    ) -> Group:
        from accelerators.distributed.init import init_process_group

        return init_process_group(self, self._activation, ranks, timeout, join_timeout)

    def to(self, data: T, *, non_blocking: bool = False) -> T:
        self._bound()
        return self._transfer.move(data, non_blocking and self.async_copies)

    def loader(
        self,
        loader: DataLoader[Any],
        *,
        split: bool = True,
        seed: int | None = None,
        group: Group | DeviceMesh | None = None,
        prefetch: int = 2,
    ) -> Loader:
        self._bound()
        from accelerators.data import make_loader

        return make_loader(self, self._job_group, group, loader, split=split, seed=seed, prefetch=prefetch)

    def data_parallel(self, module: torch.nn.Module, **ddp_options: Any) -> ParallelModule:
        self._bound()
        from accelerators.distributed.ddp import data_parallel

        if not default_group_exists():  # One that the user started is used as it is, whatever its backend.
            self._job_group()  # Raises if several ranks were launched.
        return data_parallel(self, module, ddp_options)

    def shard(
        self,
        module: torch.nn.Module,
        *,
        blocks: Blocks | None = None,
        replicas: int = 1,
        mesh: DeviceMesh | None = None,
        dtype: torch.dtype | None = None,
        recompute: bool = False,
        weights: str | PathLike[str] | None = None,
        tensor: int = 1,
        context: int = 1,
        plan: Mapping[str, str] | None = None,
    ) -> ParallelModule:
        self._bound()
        from accelerators.distributed.fsdp import Options
        from accelerators.distributed.model_parallel import Sizes, shard

        options = Options(blocks, replicas, mesh, dtype, recompute, weights)
        return shard(self, self._job_group(), module, options, Sizes(tensor, context, plan), self.shard_engine())

    def sync_batchnorm(self, module: M) -> M:
        from accelerators._ops.batchnorm import sync_batchnorm

        return sync_batchnorm(self._job_group(), module)

    def clip_grad_norm(self, model: torch.nn.Module, max_norm: float, *, group: Group | None = None) -> torch.Tensor:
        self._bound()
        from accelerators.distributed.layout.clip import clip_grad_norm

        return clip_grad_norm(self, model, max_norm, group)

    def full_state_dict(
        self, model: torch.nn.Module | torch.optim.Optimizer, *, group: Group | None = None
    ) -> dict[str, Any]:
        self._bound()
        from accelerators.distributed.layout.state_dict import full_state_dict

        return full_state_dict(self, self._job_group() if group is None else group, model, group is not None)

    def autocast(self, dtype: torch.dtype | None = None, *, enabled: bool = True) -> AbstractContextManager[None]:
        self._bound()
        return self._autocasts(dtype, enabled)()

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        closure: Callable[[], Any] | None = None,
        *,
        scaler: torch.amp.GradScaler | None = None,
        zero_grad: bool = False,
    ) -> Any:
        result = self._checked_step(optimizer, closure, scaler, zero_grad)
        self.mark_step()  # After zero_grad, so that the gradients are not outputs of a lazy graph.
        progress.steps += 1
        progress.thread = threading.get_ident()
        return result

    def mark_step(self) -> None:
        self._bound()

    def recompute(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        device = self._bound()
        from accelerators._ops.recompute import recompute

        return recompute(device, function, args, kwargs)

    def synchronize(self) -> None:
        self._bound()
        self._call_torch("synchronize")

    def manual_seed(self, seed: int) -> None:
        if not is_whole(seed, 0, 2**32 - 1):
            raise ArgumentError(f"The seed is {seed!r}, but must be a whole number from 0 to {2**32 - 1}.")
        self._bound()
        from accelerators._ops import rng

        rng.seed(int(seed))

    def get_rng_state(self) -> dict[str, Any]:
        self._bound()
        from accelerators._ops import rng

        return rng.get_state(self)

    def set_rng_state(self, state: Mapping[str, Any]) -> None:
        self._bound()
        from accelerators._ops import rng

        rng.set_state(self, state)

    def memory(self) -> Memory:
        properties = self._call_torch("get_device_properties", self._bound())
        return Memory(
            used=self._call_torch("memory_allocated"),
            peak=self._call_torch("max_memory_allocated"),
            total=getattr(properties, "total_memory", None),
        )

    def profile(self, folder: str | PathLike[str]) -> AbstractContextManager[None]:
        self._bound()
        from accelerators._ops.profile import profile

        return profile(self, self._activation.ranks or Ranks(), folder)

    def counters(self) -> Counters:
        self._bound()
        return Counters()

    def compile(self, module: T, **options: Any) -> T:
        self._bound()
        from accelerators._ops.compile import compile_model

        return cast(T, compile_model(module, options))

    def _bound(self) -> torch.device:
        progress.used = True
        try:
            device: torch.device = self._activation.thread.torch_device
        except AttributeError:
            pass
        else:
            return device
        return self._activation.activate(None)

    def _job_group(self) -> Group | None:
        """The job's group, or None for a lone process that has started none."""
        self._bound()
        problem = "each would train alone. Call device.init_process_group() first"
        return job_group(lambda: self, self._activation.ranks, RendezvousError, problem)

    @functools.cached_property
    def _transfer(self) -> Transfer:
        from accelerators._ops.transfer import Transfer

        return Transfer(self.name, self._bound(), self.dtypes)

    @functools.cached_property
    def _autocasts(self) -> Callable[[torch.dtype | None, bool], Callable[[], AbstractContextManager[None]]]:
        from accelerators._ops.autocast import autocast_maker

        return functools.cache(functools.partial(autocast_maker, self.name, self.device_type, self.dtypes))

    @functools.cached_property
    def _checked_step(self) -> Callable[..., Any]:
        from accelerators.distributed.layout.steps import checked_step

        return checked_step

    def _call_torch(self, function: str, *args: Any, default: Any = None) -> Any:
        """Call a function of torch's module for this device type, if it has that one."""
        import torch

        found = getattr(getattr(torch, self.device_type, None), function, None)
        return default if found is None else found(*args)


def _guard(probe: Callable[[BaseDevice], Probe]) -> Callable[[BaseDevice], Probe]:
    """Make a plugin's probe report its own failure instead of raising, and mark a simulated device."""

    @functools.wraps(probe)
    def guarded(self: BaseDevice) -> Probe:
        try:
            result = probe(self)
            if not isinstance(result, Probe):
                raise TypeError(f"it returned {result!r:.80}, not a Probe")
            if not isinstance(result.count, int | None):
                raise TypeError(f"its count is {result.count!r:.80}, not a whole number")
        except (Exception, SystemExit) as error:
            result = Probe(
                Status.broken,
                reason=f"The probe of {type(self).__module__} failed: {describe(error)}",
                remedy="Report this to the plugin's authors, or leave it out with ACCELERATORS_DISABLE_PLUGINS.",
            )
        simulated = self.host._simulated_device == self.name
        return result if result.simulated == simulated else dataclasses.replace(result, simulated=simulated)

    guarded._accelerators_guarded = True  # type: ignore[attr-defined]
    return guarded
