"""Google TPU, on torch-xla or on torch-tpu."""

from __future__ import annotations

from typing import TYPE_CHECKING

from accelerators import Device, Host, hookimpl
from accelerators_tpu._software import installed_stack

if TYPE_CHECKING:
    from accelerators import Preset

__all__: list[str] = []


@hookimpl
def accelerators_devices(host: Host) -> list[Device]:
    if installed_stack(host) == "xla":
        from accelerators_tpu._xla import XLATPU

        return [XLATPU(host)]
    from accelerators_tpu._native import NativeTPU

    return [NativeTPU(host)]


@hookimpl
def accelerators_presets() -> list[Preset]:
    from accelerators_tpu.simulation import PRESETS

    return PRESETS
