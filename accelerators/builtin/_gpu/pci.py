"""The graphics and compute cards on the PCI bus."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from accelerators.host import Host

DEVICES = "/sys/bus/pci/devices"
ACCELERATOR_CLASS = "0x12"
_DISPLAY_CLASS = "0x03"


class Card(NamedTuple):
    address: str
    vendor: str
    device: str
    kind: str
    """The PCI class."""


class Bus:
    """Scanned once, on first use, for all the built-in devices. A container sees the host's bus, granted or not."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def cards(self, vendor: str) -> list[Card]:
        return [card for card in self._cards if card.vendor == vendor]

    @cached_property
    def _cards(self) -> list[Card]:
        return [
            Card(address, self._read(address, "vendor"), self._read(address, "device"), kind)
            for address in self._host.list(DEVICES)
            if (kind := self._read(address, "class")).startswith((_DISPLAY_CLASS, ACCELERATOR_CLASS))
        ]

    def _read(self, address: str, attribute: str) -> str:
        return (self._host.read(f"{DEVICES}/{address}/{attribute}") or "").strip().lower()
