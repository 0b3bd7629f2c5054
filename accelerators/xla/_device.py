"""`XLADevice`: the base of any plugin that is built on torch_xla."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

from accelerators.base import BaseDevice
from accelerators.dtypes import DTypePolicy
from accelerators.plugin_utils import require_equal_groups
from accelerators.protocol import Counters, Memory, Placement, Probe, Ranks
from accelerators.xla import _settings

if TYPE_CHECKING:
    from datetime import timedelta
    from pathlib import Path

    import torch

    from accelerators.distributed.fsdp import Engine
    from accelerators.protocol._parallel import ParallelModule

T = TypeVar("T")

_NO_TOKEN = "DISABLE_NUMERIC_CC_TOKEN"
_PLAIN_FLOATS = DTypePolicy(
    autocast_alternatives=frozenset(),
    reducible=frozenset({"bfloat16", "float32"}),
    gatherable=frozenset(),
    broadcastable=frozenset(),
)


class XLADevice(BaseDevice):
    """A lazy device that is `xla:0` in every process, and is tied to its hardware by variables.

    A subclass gives `name`, `pjrt_device`, a `probe` that consults `xla_problem`, and a `place` that adds its
    vendor's variables to `xla_env`.
    """

    group_first = True
    one_graph = True
    independent_groups = False
    compiles_sort: bool = True
    """Whether the compiler takes XLA's sort. If not, `topk` and `sort` are built from comparisons."""
    native_stack: str = "the vendor's eager stack"
    """What to install for the capabilities that torch_xla lacks, for error messages."""

    @property
    @abstractmethod
    def pjrt_device(self) -> str:
        """The value of `PJRT_DEVICE` that selects this hardware."""

    @property
    def device_type(self) -> str:
        return "xla"

    @property
    def distributed_backend(self) -> str:
        return "xla"

    @property
    def static_shapes(self) -> bool:
        return True

    @property
    def capabilities(self) -> frozenset[str]:
        # Not "mesh": torch_xla reduces a DeviceMesh's subgroups over the whole world, with no error.
        return frozenset({"shard", "context", "split", "profile"})

    @property
    def hardware_dtypes(self) -> DTypePolicy:
        """The policy while none of torch_xla's own narrowing switches is on. Override this, not `dtypes`."""
        return _PLAIN_FLOATS

    @property
    def dtypes(self) -> DTypePolicy:
        return _settings.with_switches(self.hardware_dtypes, self.host.env)

    def xla_problem(self) -> Probe | None:
        """What to report if torch_xla is missing, does not match torch, or is told to run elsewhere."""
        return _settings.package_problem(self.host) or _settings.variable_problem(self.host, self.pjrt_device)

    def xla_env(self, ranks: Ranks) -> dict[str, str]:
        """The variables that torch_xla itself needs, for `Placement.env`."""
        local = {"PJRT_LOCAL_PROCESS_RANK": ranks.local_rank, "PJRT_LOCAL_PROCESS_COUNT": ranks.local_world_size}
        known = {name: str(value) for name, value in local.items() if value is not None}
        # torch_xla orders gathers by adding a token to each input, which it then multiplies by the first element of
        # the result. One gathered infinity would so turn the step's later gathers into NaN (csrc/token_handler.cpp).
        return {"PJRT_DEVICE": self.pjrt_device, _NO_TOKEN: self.host.env.get(_NO_TOKEN) or "1", **known}

    def remedy_for(self, capability: str) -> str | None:
        if capability == "mesh":
            return "On torch_xla, use split() for subgroups and shard(replicas=...) for hybrid sharding."
        if capability == "tensor":
            return f"torch_xla has no tensor parallelism by DTensor. Use shard() without it, or {self.native_stack}."
        return None

    def check_groups(self, groups: Sequence[Sequence[int]], ranks: Ranks) -> None:
        require_equal_groups(groups, "torch_xla")

    def place(self, ranks: Ranks) -> Placement:
        return Placement("xla:0", physical=str(self.visible_index(ranks)), env=self.xla_env(ranks))

    def load_runtime(self, ranks: Ranks, placement: Placement) -> None:
        from accelerators.xla._runtime import start

        start(self.name, self.pjrt_device, ranks, self.compiles_sort)

    def bind_thread(self, placement: Placement) -> None:
        import torch_xla

        torch_xla.device(0)

    def start_backend(self, store: torch.distributed.Store, ranks: Ranks, timeout: timedelta) -> None:
        import torch.distributed as dist
        import torch_xla.distributed.xla_backend  # noqa: F401  Registers the backend.
        import torch_xla.runtime as xr

        # Collectives address ranks by the runtime's ordinal, which follows the hardware and not the launcher.
        dist.init_process_group(
            "xla", store=store, rank=xr.global_ordinal(), world_size=xr.world_size(), timeout=timeout
        )

    def new_group(self, groups: Sequence[Sequence[int]], timeout: timedelta) -> torch.distributed.ProcessGroup:
        import torch.distributed as dist

        # A collective is compiled with all sibling groups, which keeps the graph the same on every rank.
        mesh = [list(members) for members in groups]
        own = next(members for members in mesh if dist.get_rank() in members)
        group: dist.ProcessGroup = dist.new_group(own, timeout, pg_options={"xla_pg_options": {"mesh": mesh}})
        return group

    def all_to_all(self, flat: torch.Tensor, group: torch.distributed.ProcessGroup) -> torch.Tensor:
        import torch_xla.core.xla_model as xm

        # The backend's own all-to-all ignores its group.
        siblings, size = cast(Any, group)._mesh, group.size()
        parts: torch.Tensor = xm.all_to_all(flat.view(size, -1), 0, 0, size, groups=siblings, pin_layout=False)
        return parts.view(-1)

    def stop_backend(self, *, failed: bool) -> None:
        if not failed:
            self.synchronize()  # A recorded collective can run only while the other ranks are still there.
        super().stop_backend(failed=failed)

    def get_generator_state(self) -> int:
        import torch_xla.core.xla_model as xm

        return int(xm.get_rng_state())

    def set_generator_state(self, state: int) -> None:
        import torch_xla.core.xla_model as xm

        xm.set_rng_state(state)

    def data_parallel(self, module: torch.nn.Module, **ddp_options: Any) -> ParallelModule:
        device = self._bound()
        from accelerators.xla._ddp import data_parallel

        replica = data_parallel(device, self._job_group(), module, ddp_options)
        self.mark_step()
        return replica

    def mark_step(self) -> None:
        self._bound()
        import torch_xla

        from accelerators.xla._kept_views import keeping_views
        from accelerators.xla._operators.copies import refuse_lost_writes

        refuse_lost_writes(forget=True)
        # A sync reseeds the generator. Undo that, or an extra sync, as for a checkpoint, would change later dropouts.
        state = self.get_generator_state()
        with keeping_views():
            torch_xla.sync()
        self.set_generator_state(state)

    def recompute(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        device = self._bound()
        from accelerators.xla._recompute import recompute

        return recompute(function, args, kwargs, device)

    def synchronize(self) -> None:
        self.mark_step()
        import torch_xla.core.xla_model as xm

        xm.wait_device_ops()

    def memory(self) -> Memory:
        device = self._bound()
        import torch_xla.core.xla_model as xm

        try:
            info = xm.get_memory_info(device)
        except RuntimeError:  # A runtime need not keep allocator statistics.
            return Memory()
        return Memory(used=info.get("bytes_used"), peak=info.get("peak_bytes_used"), total=info.get("bytes_limit"))

    @contextmanager
    def profiler(self, folder: Path) -> Iterator[None]:
        import torch_xla.debug.profiler as xp

        xp.start_trace(str(folder))
        try:
            yield
        finally:
            xp.stop_trace()

    def counters(self) -> Counters:
        self._bound()
        from torch_xla.debug.metrics import counter_value, executed_fallback_ops

        # A counter is None until its first event.
        fallbacks = {name: counter_value(name) or 0 for name in sorted(executed_fallback_ops())}
        return Counters(counter_value("UncachedCompile") or 0, fallbacks)

    def compile(self, module: T, **options: Any) -> T:
        return super().compile(module, **{"backend": "openxla", **options})

    def shard_engine(self) -> Engine:
        from accelerators.xla._fsdp import xla_engine

        return xla_engine
