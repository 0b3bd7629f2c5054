"""The TPUs of this host, from sysfs and /dev alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from accelerators import Host, Status
from accelerators.plugin_utils import pci_attribute, pci_devices, unusable

Shape = tuple[int, ...]

_PCI = "/sys/bus/pci/devices"
_GOOGLE = "0x1ae0"  # Also the vendor of every cloud VM's disk and network adapter.


class Generation(NamedTuple):
    name: str
    shapes: Mapping[int, Shape]
    """The topologies that processes on one host can form, by process count."""
    oldest: Mapping[str, str]
    """The first release of each stack that knows it."""
    entries_per_chip: int = 1
    """PCI entries, each of which is one rank's device."""
    threaded: bool = False
    """Whether one process holds both of a chip's devices."""
    dropped_by_native: str | None = None
    """The first release of torch-tpu that no longer knows it."""


class Chip(NamedTuple):
    """What one rank runs on: a chip, or one of its two cores where each has a PCI entry."""

    address: str
    node: str


class Hardware(NamedTuple):
    generation: Generation
    addresses: list[str]


# The topologies are those of torch-tpu's csrc/common/tpu_hardware.cc. The wiring is the same on both stacks.
_ALONE: dict[int, Shape] = {1: (1, 1, 1)}
_TORUS: dict[int, Shape] = {**_ALONE, 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 2, 2)}
_FLAT: dict[int, Shape] = {**_ALONE, 4: (2, 2, 1), 8: (2, 4, 1)}
_TWO_CORES: dict[int, Shape] = {**_ALONE, 2: (1, 1, 1, 2), 4: (1, 2, 1, 2), 8: (2, 2, 1, 2)}
_V8T: dict[int, Shape] = {**_ALONE, 2: (1, 2, 1), 4: (2, 2, 1)}
_V8I: dict[int, Shape] = {**_ALONE, 2: (1, 1, 1, 2), 4: (2, 1, 1, 2), 8: (4, 1, 1, 2)}
_BOTH = {"xla": "2.5", "native": "0.1"}

_BY_DEVICE_ID = {
    "0x0027": Generation("v2", _ALONE, {"xla": "2.5"}, threaded=True),
    "0x005e": Generation("v4", _TORUS, _BOTH, dropped_by_native="0.3"),
    "0x0062": Generation("v5p", _TORUS, _BOTH),
    "0x0063": Generation("v5e", _FLAT, _BOTH),
    "0x006f": Generation("v6e", _FLAT, _BOTH),
    "0x0076": Generation("7x", _TWO_CORES, {**_BOTH, "xla": "2.9"}, entries_per_chip=2),
    "0x007c": Generation("v8t", _V8T, {"native": "0.3"}),
    "0x0083": Generation("v8i", _V8I, {"native": "0.3"}, entries_per_chip=2),
}
_V3_SUBSYSTEM = "0x004f"


def find_hardware(host: Host) -> Hardware:
    ids = {address: pci_attribute(host, address, "device") for address in pci_devices(host, _GOOGLE)}
    addresses = [address for address, device in ids.items() if device in _BY_DEVICE_ID]
    if not addresses:
        raise unusable(Status.no_hardware, "No TPU is on the PCI bus")
    generation = _BY_DEVICE_ID[ids[addresses[0]]]
    if generation.threaded and pci_attribute(host, addresses[0], "subsystem_device") == _V3_SUBSYSTEM:
        generation = generation._replace(name="v3")
    return Hardware(generation, addresses)


def granted_chips(host: Host, hardware: Hardware) -> list[Chip]:
    """The chips that have a device node here. Their positions are the indices that the runtime takes."""
    nodes = _accel_nodes(host, hardware) | _vfio_nodes(host, hardware)
    chips = [Chip(address, nodes[address]) for address in hardware.addresses if address in nodes]
    if not chips:
        raise unusable(
            Status.no_driver,
            f"{len(hardware.addresses)} TPU devices are on the PCI bus, but none has a /dev/accel or /dev/vfio node",
            "Use a TPU VM image made for this generation. Start a container with --privileged, or pass it the nodes.",
        )
    return chips


def _vfio_nodes(host: Host, hardware: Hardware) -> dict[str, str]:
    nodes = {}
    for address in hardware.addresses:
        group = host.resolve(f"{_PCI}/{address}/iommu_group")
        if group and host.exists(node := f"/dev/vfio/{group.rpartition('/')[2]}"):
            nodes[address] = node
    # A sandbox leaves unreadable files for the chips that it withholds, and torch-tpu does not count those. If none
    # can be opened, all are kept so that the probe reports the permissions.
    return {address: node for address, node in nodes.items() if host.accessible(node)} or nodes


def _accel_nodes(host: Host, hardware: Hardware) -> dict[str, str]:
    """Up to v4. Other vendors' devices have such nodes too, so each is traced to its PCI entry."""
    names = host.list("/sys/class/accel")
    if names:
        owners = [(host.resolve(f"/sys/class/accel/{name}/device") or "").rpartition("/")[2] for name in names]
    else:  # A sandbox may show the nodes without their class.
        owners, names = hardware.addresses, [f"accel{index}" for index in range(len(hardware.addresses))]
    return {owner: f"/dev/{name}" for owner, name in zip(owners, names, strict=True) if host.exists(f"/dev/{name}")}
