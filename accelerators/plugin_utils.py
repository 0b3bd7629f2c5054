"""Helpers that device plugins and framework adapters share. Importing this module does not import torch."""

from __future__ import annotations

import dataclasses
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from accelerators._utils.messages import normalize_name
from accelerators._utils.parsing import release
from accelerators.errors import DeviceUnavailableError, UnsupportedError
from accelerators.host import Host
from accelerators.protocol import Device, Probe, Status

__all__ = [
    "ProbeBuilder",
    "normalize_name",
    "pci_attribute",
    "pci_devices",
    "release",
    "require_equal_groups",
    "skipped_in_dry_run",
    "temporary_environ",
    "unusable",
    "with_rng_replay",
]

T = TypeVar("T")

_PCI = "/sys/bus/pci/devices"
_pci_vendors: weakref.WeakKeyDictionary[Host, dict[str, str]] = weakref.WeakKeyDictionary()


def pci_devices(host: Host, vendor: str) -> list[str]:
    """The addresses of a vendor's PCI devices. A container sees those of its host, whether or not it may use them.

    The bus is scanned once for each `Host`, however many plugins ask.

    Args:
        host: The machine.
        vendor: The vendor's id as sysfs writes it, such as `"0x10de"`.
    """
    if (vendors := _pci_vendors.get(host)) is None:
        vendors = _pci_vendors[host] = {address: pci_attribute(host, address, "vendor") for address in host.list(_PCI)}
    return [address for address, found in vendors.items() if found == vendor.lower()]


def pci_attribute(host: Host, address: str, name: str) -> str:
    """A sysfs attribute of a PCI device, such as `device` or `class`, in lower case. Empty if it is missing."""
    return (host.read(f"{_PCI}/{address}/{name}") or "").strip().lower()


def unusable(status: Status, reason: str, remedy: str | None = None) -> DeviceUnavailableError:
    """The error to raise for a device that cannot be used. Inside a `ProbeBuilder`, it becomes the probe's result."""
    sentences = (f"{text.rstrip('. ')}." for text in (reason, remedy) if text)
    return DeviceUnavailableError(" ".join(sentences), Probe(status, count=0, reason=reason, remedy=remedy))


class ProbeBuilder:
    """Lets a probe be written as a series of checks, each of which may raise `unusable(...)`.

    Set `model`, `stack` and `count` inside the `with` block as they become known, and return `result` after it. A
    failed check ends the block, and its result still names the model and the stack.
    """

    def __init__(self) -> None:
        self.model: str | None = None
        self.stack: str | None = None
        self.count: int | None = None
        self._failure: Probe | None = None

    def __enter__(self) -> ProbeBuilder:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._failure = error.probe if isinstance(error, DeviceUnavailableError) else None
        return self._failure is not None

    @property
    def result(self) -> Probe:
        """The failed check's status, reason and remedy, or else `available` with the count."""
        if self._failure is None:
            return Probe(Status.available, self.count, self.model, self.stack)
        return dataclasses.replace(self._failure, count=0, model=self.model or self._failure.model, stack=self.stack)


def require_equal_groups(groups: Sequence[Sequence[int]], stack: str) -> None:
    """For `check_groups`, on a stack that compiles a collective for all sibling groups at once.

    Raises:
        UnsupportedError: The groups differ in size. The message names `stack`.
    """
    if len(sizes := sorted({len(members) for members in groups})) > 1:
        raise UnsupportedError(
            f"These groups have {' and '.join(map(str, sizes))} ranks, but {stack} runs each collective on all sibling "
            "groups at once, so they must have one size. Put the same number of ranks in every group."
        )


def with_rng_replay(
    function: Callable[..., T], get_state: Callable[[], Any], set_state: Callable[[Any], None]
) -> Callable[..., T]:
    """Wrap a function so that every later call draws the random numbers that its first call drew.

    This is for `recompute`, on a device whose generator `torch.utils.checkpoint` does not restore. A later call leaves
    the generator as it found it.
    """
    first_state: list[Any] = []

    def replayed(*args: Any, **kwargs: Any) -> T:
        state = get_state()
        if not first_state:
            first_state.append(state)
            return function(*args, **kwargs)
        set_state(first_state[0])
        try:
            return function(*args, **kwargs)
        finally:
            set_state(state)

    return replayed


def skipped_in_dry_run(device: Device, target: object) -> bool:
    """Whether the device only extracts graphs, in which case this warns that `target` is not written."""
    if dry_run := device.dry_run:
        message = f"{target} was not written: this run only extracts graphs, so its numbers are garbage."
        warnings.warn(message, stacklevel=3)
    return dry_run


@contextmanager
def temporary_environ(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables for the length of a block; a value of None unsets one.

    Afterwards all of `os.environ` is as it was before, so whatever the block itself wrote is undone too.
    """
    before = dict(os.environ)
    try:
        _write_environ(changes)
        yield
    finally:
        _write_environ(dict.fromkeys(os.environ) | before)


def _write_environ(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
