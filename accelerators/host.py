"""`Host`: the only way that probes and launchers see the machine."""

from __future__ import annotations

import builtins
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any


class Host(ABC):
    """A read-only view of a machine, real or replayed. A missing thing is None, empty or false, never an exception."""

    _replayed = False
    _simulated_device: str | None = None

    @staticmethod
    def current() -> Host:
        """This machine, read on demand; under `ACCELERATORS_SIMULATE`, that preset's."""
        if preset := os.environ.get("ACCELERATORS_SIMULATE", "").strip():
            from accelerators.simulation._engine import simulated_host

            return simulated_host(preset)
        from accelerators._hosts.live import LIVE_HOST

        return LIVE_HOST

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Host:
        """Replay a snapshot file, such as `accelerators doctor --capture` writes."""
        from accelerators._hosts.snapshot import load

        return load(path)

    @staticmethod
    def from_snapshot(snapshot: Mapping[str, Any]) -> Host:
        """Replay a snapshot that is already parsed."""
        from accelerators._hosts.snapshot import parse

        return parse(snapshot)

    @property
    @abstractmethod
    def env(self) -> Mapping[str, str]:
        """The variables as they are now, less what activating a device wrote."""

    @property
    @abstractmethod
    def initial_env(self) -> Mapping[str, str]:
        """The variables that the process started with."""

    @property
    @abstractmethod
    def platform(self) -> str:
        """As `sys.platform`."""

    @property
    @abstractmethod
    def machine(self) -> str:
        """As `platform.machine()`."""

    @property
    @abstractmethod
    def torch_build(self) -> Mapping[str, str]:
        """Those of `cuda`, `hip` and `xpu` that `torch/version.py` sets; empty for a CPU build."""

    @abstractmethod
    def package_version(self, name: str) -> str | None:
        """The version of an installed distribution. torch's is that of `torch/version.py`, with its local part."""

    @abstractmethod
    def read(self, path: str) -> str | None:
        """The text of a regular file. Device nodes are never opened."""

    @abstractmethod
    def list(self, path: str) -> builtins.list[str]:
        """The names in a folder, sorted."""

    @abstractmethod
    def resolve(self, path: str) -> str | None:
        """The absolute path with every link followed."""

    def exists(self, path: str) -> bool:
        """Whether anything is there, once links are followed."""
        return self.resolve(path) is not None

    @abstractmethod
    def accessible(self, path: str) -> bool:
        """Whether this user may open it: a device node for reading and writing, anything else for reading."""
