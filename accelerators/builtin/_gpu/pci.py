"""The graphics and compute boards on the PCI bus. A board can hold several devices."""

from __future__ import annotations

from typing import NamedTuple

from accelerators.host import Host
from accelerators.plugin_utils import pci_attribute, pci_devices

DEVICES = "/sys/bus/pci/devices"
ACCELERATOR_CLASS = "0x12"
_DISPLAY_CLASS = "0x03"


class Board(NamedTuple):
    address: str
    device: str
    kind: str
    """The PCI class."""


def find_boards(host: Host, vendor: str) -> list[Board]:
    return [
        Board(address, pci_attribute(host, address, "device"), kind)
        for address in pci_devices(host, vendor)
        if (kind := pci_attribute(host, address, "class")).startswith((_DISPLAY_CLASS, ACCELERATOR_CLASS))
    ]
