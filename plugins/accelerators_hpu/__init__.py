"""Intel Gaudi, through habana_frameworks.torch in lazy or eager mode."""

from __future__ import annotations

from typing import TYPE_CHECKING

from accelerators import Device, Host, hookimpl
from accelerators_hpu._configure import configure
from accelerators_hpu._vendor_writes import rendezvous_variables

if TYPE_CHECKING:
    from accelerators import Preset

__all__ = ["configure"]


@hookimpl
def accelerators_devices(host: Host) -> list[Device]:
    from accelerators_hpu._device import Gaudi

    return [Gaudi(host)]


@hookimpl
def accelerators_disowned_variables(host: Host) -> list[str]:
    return rendezvous_variables(host)


@hookimpl
def accelerators_presets() -> list[Preset]:
    from accelerators_hpu.simulation import PRESETS

    return PRESETS
