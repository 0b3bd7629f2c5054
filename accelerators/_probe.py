"""What a probe reports. It stands below the errors, because one of them carries a probe."""

from __future__ import annotations

import enum
from dataclasses import dataclass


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


def explain(name: str, probe: Probe) -> str:
    """Why that device cannot be used, and what to do."""
    sentences = (f"{name} is unusable ({probe.status}): {probe.reason}", probe.remedy)
    return " ".join(f"{sentence.rstrip('. ')}." for sentence in sentences if sentence)
