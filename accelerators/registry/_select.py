"""`get_device` and `list_devices`."""

from __future__ import annotations

import os
import warnings

from accelerators import _plugins
from accelerators._interfaces.driver import require_available
from accelerators._probe import explain
from accelerators._utils.messages import normalize_name, suggest
from accelerators.base import BaseDevice
from accelerators.errors import DeviceUnavailableError, FallbackWarning, PluginError, UnknownDeviceError
from accelerators.host import Host
from accelerators.launchers._detect import get_ranks
from accelerators.protocol import Device, Probe, Status
from accelerators.registry._catalog import Unusable, catalog

_UNUSABLE = (Status.no_driver, Status.no_software, Status.broken)
_chosen: dict[object, BaseDevice] = {}


def get_device(name: str | None = None, *, host: Host | None = None) -> Device:
    """The device named by the argument, else by `ACCELERATORS_DEVICE`, else the best one available.

    Args:
        name: A device's name, or `"auto"`. A named device never falls back to another.
        host: A machine to decide for in place of this one. Without it, the same object comes back each time.

    Raises:
        UnknownDeviceError: No plugin registers that name.
        DeviceUnavailableError: The named device is unusable, or a job of several ranks would fall back to the CPU.
    """
    live = host is None
    host = host or Host.current()
    wanted = normalize_name(name) or normalize_name(host.env.get("ACCELERATORS_DEVICE"))
    if not live:
        return _choose(catalog(host, live=False), wanted, host)
    with _plugins.lock:
        key = (host, wanted, *_plugins.plugins(os.environ))
        if key not in _chosen:
            _chosen[key] = _choose(catalog(host, live=True), wanted, host)
        return _chosen[key]


def list_devices(*, host: Host | None = None) -> list[Device]:
    """Every registered device, usable or not, best first."""
    devices = catalog(host or Host.current(), live=host is None)
    return [*sorted(devices, key=lambda device: not device.is_available())]


def _unpickle(name: str) -> Device:
    return _named(catalog(Host.current(), live=True), name)


def _choose(devices: list[BaseDevice], wanted: str | None, host: Host) -> BaseDevice:
    device = _best(devices, host) if wanted is None else _named(devices, wanted)
    if isinstance(device, Unusable) and device.rivals:
        raise PluginError(explain(device.name, device.probe()))
    if wanted is not None:
        require_available(device)
    return device


def _named(devices: list[BaseDevice], name: str) -> BaseDevice:
    for device in devices:
        if device.name == name:
            return device
    raise UnknownDeviceError(f"No device is named {name!r}. {suggest(name, (device.name for device in devices))}")


def _best(devices: list[BaseDevice], host: Host) -> BaseDevice:
    probes = {device: device.probe() for device in devices}
    usable = [device for device in devices if probes[device].status is Status.available or _contested(device)]
    if not usable:
        reasons = " ".join(explain(device.name, probe) for device, probe in probes.items())
        raise DeviceUnavailableError(f"No device is available. {reasons}")
    best = usable[0]
    if len(tied := [device.name for device in usable if device.priority == best.priority]) > 1:
        warnings.warn(
            f"{' and '.join(tied)} are available with the same priority; using {best.name}. "
            "Set ACCELERATORS_DEVICE to choose.",
            stacklevel=4,
        )
    passed_over = {
        device.name: probe
        for device, probe in probes.items()
        if probe.status is Status.broken or (probe.status in _UNUSABLE and device.priority > best.priority)
    }
    if best.name == "cpu" and passed_over:
        _report_fallback(passed_over, host)
    return best


def _contested(device: BaseDevice) -> bool:
    return isinstance(device, Unusable) and any(rival.is_available() for rival in device.rivals)


def _report_fallback(passed_over: dict[str, Probe], host: Host) -> None:
    reasons = " ".join(explain(name, probe) for name, probe in passed_over.items())
    world_size = get_ranks(host=host).world_size
    if world_size > 1:
        raise DeviceUnavailableError(
            f"This job of {world_size} ranks would run on the CPU. {reasons} "
            "To run on the CPU anyway, set ACCELERATORS_DEVICE=cpu.",
            next(iter(passed_over.values())),
        )
    warnings.warn(f"Using the CPU. {reasons} Set ACCELERATORS_DEVICE=cpu to silence this.", FallbackWarning, 5)
