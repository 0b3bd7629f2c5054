"""What a framework imports: the `Device` protocol and the values that it trades in."""

from __future__ import annotations

import enum
from abc import ABCMeta
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from accelerators.errors import LauncherError

if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from datetime import timedelta

    import torch

    from accelerators.distributed.group import Group
    from accelerators.dtypes import DTypePolicy

    _ProtocolMeta = ABCMeta
else:
    _ProtocolMeta = type(Protocol)

T = TypeVar("T")


class Status(str, enum.Enum):
    """Whether a device can be used and, if not, what is lacking."""

    available = "available"
    no_hardware = "no_hardware"
    no_driver = "no_driver"
    """On the bus, but without a usable device node."""
    no_software = "no_software"
    """Packages are missing, placeholders or mismatched."""
    hidden = "hidden"
    """Hidden by a visibility variable."""
    broken = "broken"
    """A malformed variable, a failed card or a failed plugin."""

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Probe:
    """What files and variables say about a device."""

    status: Status
    count: int | None = None
    """Devices that ranks can be placed on, after visibility variables; None where files cannot tell."""
    model: str | None = None
    stack: str | None = None
    """Which of the vendor's software stacks is installed."""
    reason: str | None = None
    """Given for every status but `available`."""
    remedy: str | None = None
    """Given for every status but `available` and `no_hardware`."""
    simulated: bool = False
    """Stamped by the core; a plugin leaves it alone."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "status", Status(self.status))


@dataclass(frozen=True)
class Ranks:
    """This process's place in the job. `Ranks()` is a world of one.

    What is neither given nor deducible is None, never a guess; `init_process_group()` fills it in.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    launcher: str = "none"

    def __post_init__(self) -> None:
        if contradiction := self._contradiction():
            raise LauncherError(f"{contradiction}.")
        if self.world_size == 1:
            self._deduce(local_world_size=1)
        if self.local_world_size == 1:
            self._deduce(local_rank=0)
        if self.local_world_size == self.world_size:
            self._deduce(local_rank=self.rank, node_rank=0, master_addr="127.0.0.1")

    def to_env(self) -> dict[str, str]:
        """The known fields under torchrun's names, for software that reads only those."""
        fields = {
            "RANK": self.rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_world_size,
            "GROUP_RANK": self.node_rank,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
        }
        return {name: str(value) for name, value in fields.items() if value is not None}

    def _deduce(self, **fields: object) -> None:
        for name, value in fields.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)

    def _contradiction(self) -> str | None:
        limits = (
            ("world size", self.world_size, 1, 2**31 - 1),
            ("rank", self.rank, 0, self.world_size - 1),
            ("local world size", self.local_world_size, 1, self.world_size),
            ("local rank", self.local_rank, 0, (self.local_world_size or self.world_size) - 1),
            ("node rank", self.node_rank, 0, self.world_size - 1),
            ("master port", self.master_port, 1, 65535),
        )
        for what, value, lowest, highest in limits:
            if value is not None and not lowest <= value <= highest:
                return f"The {what} is {value}, but must be from {lowest} to {highest}"
        return None


@dataclass(frozen=True)
class Placement:
    """The device that one rank gets."""

    device: str
    """As torch spells it: `"cuda:1"`, `"xla:0"`."""
    physical: str | None = None
    """The core, module or GPU as its visibility variable names it; None for the CPU."""
    unique_id: str | None = None
    """A UUID or PCI address where known. The meeting refuses two ranks on one host that share it."""
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Variables to set before the runtime starts."""


@dataclass(frozen=True)
class Memory:
    """Device memory in bytes; None where the device does not tell."""

    used: int | None = None
    peak: int | None = None
    total: int | None = None


@dataclass(frozen=True)
class Peer:
    """One rank as a plugin sees it at the meeting."""

    ranks: Ranks
    address: str
    """An IP address at which the other ranks reach its host."""
    port: int
    """A TCP port on that host, kept free until the meeting ends."""
    shared: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What its `share()` returned."""


class _CheckedWithoutReading(_ProtocolMeta):
    """Before Python 3.12, isinstance() reads every property of a protocol, and reading `torch_device` activates."""

    def __instancecheck__(cls, instance: object) -> bool:
        return {name for name in vars(cls) if not name.startswith("_")} <= set(dir(instance))


@runtime_checkable
class Device(Protocol, metaclass=_CheckedWithoutReading):
    """One kind of hardware. Frameworks type against this; plugins subclass `BaseDevice`.

    The members up to `place` are free of side effects. The first use of any later one activates the device.
    """

    @property
    def name(self) -> str:
        """The hardware, not the software under it: `"neuron"`, never `"xla"`."""

    @property
    def device_type(self) -> str:
        """torch's word for it: `"xla"`, `"hpu"`, `"cuda"`."""

    @property
    def distributed_backend(self) -> str:
        """The name of its torch.distributed backend."""

    @property
    def dtypes(self) -> DTypePolicy:
        """Its dtype quirks."""

    @property
    def static_shapes(self) -> bool:
        """Whether each new shape compiles again, so that batches should be padded."""

    @property
    def dry_run(self) -> bool:
        """Whether this is a graph-extraction run, in which every number is garbage."""

    def probe(self) -> Probe:
        """Look for the device in files and variables."""

    def is_available(self) -> bool:
        """Whether the probe's status is `available`."""

    def place(self, ranks: Ranks) -> Placement:
        """Decide which device that rank gets, or raise `PlacementError`."""

    def activate(self, ranks: Ranks | None = None) -> None:
        """Apply the placement and start the vendor's runtime, once; bind the calling thread, each time."""

    @property
    def torch_device(self) -> torch.device:
        """This rank's device."""

    def init_process_group(
        self, *, ranks: Ranks | None = None, timeout: timedelta | float = 1800, join_timeout: timedelta | float = 600
    ) -> Group:
        """Meet the other ranks, activate the device and start torch.distributed's default group.

        `timeout` bounds each collective and `join_timeout` each step of the meeting; numbers are seconds.
        """

    def to(self, data: T, *, non_blocking: bool = False) -> T:
        """Move a tensor, a module or any nest of them here, refusing values that the device cannot hold."""

    def data_parallel(self, module: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
        """Wrap a module so that `backward()` averages its gradients. The result has `.module` and `.no_sync()`."""

    def autocast(self, dtype: torch.dtype | None = None, *, enabled: bool = True) -> AbstractContextManager[None]:
        """Mixed precision for this device, by default in `dtypes.autocast`."""

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        closure: Callable[[], Any] | None = None,
        *,
        scaler: torch.amp.GradScaler | None = None,
    ) -> Any:
        """Update the weights, with the step marks that the device needs. A scaler is stepped and updated."""

    def mark_step(self) -> None:
        """End a lazy graph after a micro-batch or an evaluation batch. Free on eager devices."""

    def recompute(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` under activation checkpointing."""

    def synchronize(self) -> None:
        """Wait until the device has finished all work given to it."""

    def manual_seed(self, seed: int) -> None:
        """Seed Python, NumPy if installed, torch and the device. The seed is from 0 to 2**32 - 1."""

    def get_rng_state(self) -> dict[str, Any]:
        """The state of those generators, in a form that loads with `weights_only=True`."""

    def set_rng_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `get_rng_state()` returned."""

    def memory(self) -> Memory:
        """This rank's device memory."""

    def compile(self, module: T, **options: Any) -> T:
        """`torch.compile` with the device's own backend, or the module itself where the stack compiles anyway."""


@runtime_checkable
class Precompiles(Protocol):
    """A device that can collect a job's graphs in a trial run, and compile them before the real one."""

    def extraction_env(self) -> Mapping[str, str]:
        """The variables that make a process a trial run, with `dry_run` true."""

    def compile_graphs(self) -> None:
        """Compile what the trial run collected into the cache that the real run will use. Call it once per node."""
