"""The hooks that a plugin may implement. Each only registers things, and none may import torch or vendor code."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from accelerators._interfaces.launcher import Launcher
    from accelerators._interfaces.preset import Preset
    from accelerators.host import Host
    from accelerators.protocol import Device

hookimpl = pluggy.HookimplMarker("accelerators")
_hookspec = pluggy.HookspecMarker("accelerators")


@_hookspec
def accelerators_devices(host: Host) -> Iterable[Device]:
    """The plugin's devices on this host, usable or not, each in the class for the installed stack."""
    return ()


@_hookspec
def accelerators_launchers() -> Iterable[Launcher]:
    """Launchers that the plugin can read ranks from."""
    return ()


@_hookspec
def accelerators_disowned_variables(host: Host) -> Iterable[str]:
    """Variables that a vendor's import wrote. Launchers see them as the process started with them."""
    return ()


@_hookspec
def accelerators_presets() -> Iterable[Preset]:
    """Machines for the simulator."""
    return ()
