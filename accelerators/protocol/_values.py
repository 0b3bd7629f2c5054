"""The values that devices, launchers and frameworks exchange."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from accelerators.errors import LauncherError


@dataclass(frozen=True)
class Ranks:
    """This process's place in the job. `Ranks()` is a world of one.

    What is neither given nor deducible is None, never a guess; `init_process_group()` fills it in.
    """

    rank: int = 0
    """This process's number in the job, from 0."""
    world_size: int = 1
    """The number of processes in the job."""
    local_rank: int | None = None
    """Its number among the processes on this host, which picks its device."""
    local_world_size: int | None = None
    """The number of processes on this host."""
    node_rank: int | None = None
    """This host's number in the job."""
    master_addr: str | None = None
    """The name or address of rank 0's host, where the store listens."""
    master_port: int | None = None
    """The store's TCP port."""
    launcher: str = "none"
    """The name of the launcher that gave these values."""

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
    """A UUID or PCI address where known. The rendezvous refuses two ranks on one host that share it."""
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Variables to set before the runtime starts."""


@dataclass(frozen=True)
class Memory:
    """Device memory in bytes; None where the device does not tell."""

    used: int | None = None
    peak: int | None = None
    total: int | None = None


class Counters(NamedTuple):
    """What has slowed this process's steps so far; None where the stack does not tell."""

    compilations: int | None = None
    """How many graphs have been compiled."""
    cpu_fallbacks: Mapping[str, int] | None = None
    """How often each operator ran on the CPU for lack of a kernel, under the stack's own name for it."""


@dataclass(frozen=True)
class Peer:
    """One rank as a plugin sees it at the rendezvous."""

    ranks: Ranks
    address: str
    """An IP address at which the other ranks reach its host."""
    port: int
    """A TCP port on that host, kept free until the rendezvous ends."""
    shared: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What its `share()` returned."""
