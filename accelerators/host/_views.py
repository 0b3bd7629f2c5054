"""Hosts that show another host with something changed."""

from __future__ import annotations

import builtins
from collections.abc import Collection, Iterator, Mapping

from accelerators.host._base import Host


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

    def _before_torch_import(self) -> None:
        self._inner._before_torch_import()

    def _files_at(self, path: str) -> Host:
        """The host that answers for this path."""
        return self._inner


class _Restored(Mapping[str, str]):
    """A view, not a copy: copying would make a capture record every variable."""

    def __init__(self, host: Host, names: Collection[str]) -> None:
        self._host, self._names = host, names

    def __getitem__(self, name: str) -> str:
        return (self._host.initial_env if name in self._names else self._host.env)[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._host.env if name not in self._names or name in self._host.initial_env)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class DisownedHost(HostView):
    """Shows the named variables as the process started with them."""

    def __init__(self, inner: Host, names: Collection[str]) -> None:
        super().__init__(inner)
        self._env = _Restored(inner, names)

    @property
    def env(self) -> Mapping[str, str]:
        return self._env
