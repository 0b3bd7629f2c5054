"""A host without the variables that a vendor's import wrote."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from accelerators._hosts.view import HostView
from accelerators.host import Host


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
