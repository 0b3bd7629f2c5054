"""The base of hosts that show another host with something changed."""

from __future__ import annotations

import builtins
from collections.abc import Mapping

from accelerators.host import Host


class HostView(Host):
    def __init__(self, inner: Host) -> None:
        self._inner = inner
        self._replayed = inner._replayed
        self._simulated_device = inner._simulated_device

    @property
    def env(self) -> Mapping[str, str]:
        return self._inner.env

    @property
    def initial_env(self) -> Mapping[str, str]:
        return self._inner.initial_env

    @property
    def platform(self) -> str:
        return self._inner.platform

    @property
    def machine(self) -> str:
        return self._inner.machine

    @property
    def torch_build(self) -> Mapping[str, str]:
        return self._inner.torch_build

    def package_version(self, name: str) -> str | None:
        return self._inner.package_version(name)

    def read(self, path: str) -> str | None:
        return self._files_at(path).read(path)

    def list(self, path: str) -> builtins.list[str]:
        return self._files_at(path).list(path)

    def resolve(self, path: str) -> str | None:
        return self._files_at(path).resolve(path)

    def accessible(self, path: str) -> bool:
        return self._files_at(path).accessible(path)

    def _files_at(self, path: str) -> Host:
        """The host that answers for this path."""
        return self._inner
