"""Every device that the plugins register for a host, with broken plugins and name conflicts accounted for."""

from __future__ import annotations

from collections import defaultdict

from accelerators import _plugins
from accelerators._interfaces.launcher import Launcher, check_launcher
from accelerators._plugins import Plugin
from accelerators._utils.messages import normalize_name
from accelerators.base import BaseDevice
from accelerators.dtypes import DTypePolicy
from accelerators.host import Host
from accelerators.protocol import Probe, Status

_live: dict[tuple[Host, Plugin], list[BaseDevice]] = {}


class Unusable(BaseDevice):
    """Stands in the list for a plugin that failed, or for a name that two plugins claim."""

    device_type = distributed_backend = "none"

    def __init__(self, host: Host, name: str, reason: str, remedy: str, rivals: list[BaseDevice] | None = None) -> None:
        super().__init__(host)
        self._name = name
        self._probe = Probe(Status.broken, reason=reason, remedy=remedy)
        self.rivals = rivals or []
        self.priority = max((rival.priority for rival in self.rivals), default=self.priority)

    @property
    def name(self) -> str:
        return self._name

    def probe(self) -> Probe:
        return self._probe


def catalog(host: Host, *, live: bool) -> list[BaseDevice]:
    """The devices, highest priority first. On the live host a plugin is asked once, so its objects keep their state."""
    claims: dict[str, list[tuple[Plugin, BaseDevice]]] = defaultdict(list)
    plugins = _plugins.plugins(host.env)
    with _plugins.lock:
        for plugin in plugins:
            cache = _live if live else {}
            if (host, plugin) not in cache:
                cache[host, plugin] = _devices_of(plugin, host)
            for device in cache[host, plugin]:
                claims[device.name].append((plugin, device))
    devices = {name: _settle(host, name, claimants) for name, claimants in claims.items()}
    for plugin in plugins:
        if plugin.failures:
            name = plugin.name
            while name in devices:
                name += "-plugin"
            reason = f"The plugin {plugin.name!r} from {plugin.distribution} {next(iter(plugin.failures.values()))}"
            remedy = f"Repair or uninstall {plugin.distribution}, or set {_plugins.DISABLE}={plugin.name}."
            devices[name] = Unusable(host, name, reason, remedy)
    return sorted(devices.values(), key=lambda device: (-device.priority, device.name))


def _devices_of(plugin: Plugin, host: Host) -> list[BaseDevice]:
    # The other hooks run too, so that a failure in one of them is listed.
    plugin.collect("accelerators_launchers", Launcher, check_launcher)  # type: ignore[type-abstract]
    plugin.collect("accelerators_disowned_variables", str, host=host)
    return plugin.collect("accelerators_devices", BaseDevice, _check_device, host=host)  # type: ignore[type-abstract]


def _check_device(device: BaseDevice) -> None:
    kinds = {"name": str, "device_type": str, "distributed_backend": str, "priority": int, "dtypes": DTypePolicy}
    for attribute, kind in (kinds | {"host": Host}).items():
        if not isinstance(value := getattr(device, attribute), kind):
            raise TypeError(f"{type(device).__name__}.{attribute} is {value!r:.80}, but must be {kind.__name__}")
    if normalize_name(device.name) != device.name:
        raise ValueError(f"the device name {device.name!r} must be lower case, without outer spaces, and not 'auto'")


def _settle(host: Host, name: str, claimants: list[tuple[Plugin, BaseDevice]]) -> BaseDevice:
    if len(claimants) > 1:
        claimants = [claim for claim in claimants if not claim[0].shipped] or claimants
    if len(claimants) == 1:
        return claimants[0][1]
    owners = " and ".join(plugin.distribution for plugin, _ in claimants)
    entry_points = " or ".join(plugin.name for plugin, _ in claimants)
    remedy = f"Uninstall one, or set {_plugins.DISABLE} to {entry_points}."
    return Unusable(host, name, f"{owners} each register a device named {name!r}", remedy, [d for _, d in claimants])
