"""The process's variables, kept apart from those that activation wrote.

Activation narrows visibility variables and exports ranks for the vendor. Deciding again from those values would give
another answer, so the live `Host` goes on showing what stood there before.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_AT_IMPORT = dict(os.environ)
_written: dict[str, tuple[str | None, str]] = {}  # name: (the value before, the value written)


class UserEnvironment(Mapping[str, str]):
    """A live view of `os.environ` without activation's writes."""

    def __getitem__(self, name: str) -> str:
        value: str | None = os.environ[name]
        if name in _written and _written[name][1] == value:
            value = _written[name][0]
        if value is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (name for name in os.environ if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def export(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        _written[name] = (UserEnvironment().get(name), value)
        os.environ[name] = value


@contextmanager
def vendor_writes() -> Iterator[None]:
    """Count whatever the block writes as activation's."""
    before, users = dict(os.environ), dict(UserEnvironment())
    try:
        yield
    finally:
        for name, value in os.environ.items():
            if before.get(name) != value:
                _written[name] = (users.get(name), value)


def initial() -> dict[str, str]:
    """The variables that the process started with."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")[:-1]
    except OSError:
        return _AT_IMPORT
    # A process that sets its title, as Ray's workers do, overwrites this area.
    if not all("=" in entry for entry in entries):
        return _AT_IMPORT
    return dict(entry.split("=", 1) for entry in entries)
