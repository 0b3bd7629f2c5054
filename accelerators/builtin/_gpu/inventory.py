"""What files and variables say about one vendor's GPUs, and the probe results that all vendors share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from accelerators.host import Host
from accelerators.protocol import Probe, Status

WSL_NODE = "/dev/dxg"
_MOST_GPUS = 64


class GPU(NamedTuple):
    name: str
    """What the visibility variable calls it."""
    uuid: str | None = None
    """What the visibility variable could call it, where known."""
    unique_id: str | None = None
    """Set only if two ranks on a host with the same value are certain to have the same GPU."""
    model: str | None = None


class Inventory(NamedTuple):
    probe: Probe
    visible: Sequence[GPU] = ()
    """In the order of torch's indices."""


def uncounted() -> list[GPU]:
    """Placeholders for a visibility variable to choose from, where no file lists the GPUs."""
    return [GPU(str(index)) for index in range(_MOST_GPUS)]


def available(visible: Sequence[GPU], *, counted: bool = True, stack: str | None = None) -> Inventory:
    models = dict.fromkeys(gpu.model for gpu in visible if gpu.model)
    count = len(visible) if counted else None
    return Inventory(Probe(Status.available, count, ", ".join(models) or None, stack), visible)


def unusable(status: Status, reason: str, remedy: str | None = None) -> Inventory:
    return Inventory(Probe(status, count=0, reason=reason, remedy=remedy))


def hides_on_purpose(mask: str | None) -> bool:
    """Whether this is one of the ways in which people and schedulers write "no GPU"."""
    if mask is None:
        return False
    word = mask.strip().strip("'\"").lower()
    return word in ("", "none", "void", "nodevfiles") or (word[0] == "-" and word[1:2] in tuple("123456789"))


def hidden(host: Host, variable: str) -> Inventory:
    reason = f"{variable}={host.env[variable][:100]!r} hides every GPU"
    return unusable(Status.hidden, reason, f"Unset {variable}, or list the GPUs to use in it")


def selects_nothing(host: Host, variable: str, among: int | None, grammar: str) -> Inventory:
    gpus = "no GPU" if among is None else f"none of the {among} GPU(s) that it can choose from"
    reason = f"{variable}={host.env[variable][:100]!r} selects {gpus}"
    return unusable(Status.broken, reason, f"Unset {variable}, or set it to {grammar}")


def wrong_torch(host: Host, vendor: str, build: str) -> Inventory:
    version = host.package_version("torch")
    found = f"torch {version} is not built for {build}" if version else "torch is not installed"
    remedy = f"Install torch's {build} build: see https://pytorch.org/get-started/locally/"
    return unusable(Status.no_software, f"An {vendor} GPU is present, but {found}", remedy)


def denied(node: str) -> Inventory:
    remedy = f"Request GPUs from the scheduler or the container runtime, or join the group that owns {node}"
    return unusable(Status.no_driver, f"This process may not open {node}", remedy)
