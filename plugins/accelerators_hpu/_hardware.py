"""The Gaudi cards of a host, from /dev and sysfs alone. Opening a card's node would claim it."""

from __future__ import annotations

import re
from typing import NamedTuple

from accelerators import DeviceUnavailableError, Host, Status
from accelerators.plugin_utils import pci_devices, unusable

GAUDI1 = "Gaudi"

_PCI = "/sys/bus/pci/devices"
_HABANA = "0x1da3"  # /dev/accel also holds NPUs and other vendors' cards.
_MODELS = {
    **dict.fromkeys(("0x1000", "0x1001", "0x1010", "0x1011"), GAUDI1),
    "0x1020": "Gaudi2",
    **dict.fromkeys(("0x1060", "0x1063"), "Gaudi3"),
}
# Other states than these end by themselves, such as the reset that follows every job.
_FAILED = ("disabled", "needs reset", "malfunction")


class _Layout(NamedTuple):
    sysfs: str
    attributes: str
    nodes: str
    stem: str


_LAYOUTS = (
    _Layout("/sys/class/accel", "/device", "/dev/accel", "accel"),
    _Layout("/sys/class/habanalabs", "", "/dev", "hl"),
)


class Card(NamedTuple):
    model: str
    node: str
    module: int | None
    """Its slot in the server, which is unrelated to the number of its node. Drivers before late 2023 do not tell."""
    address: str | None
    state: str


def find_cards(host: Host) -> list[Card]:
    """The cards with a node in /dev. A container sees all of its host's cards in sysfs, but only its own in /dev."""
    for layout in _LAYOUTS:
        if granted := [card for card in _cards_in(host, layout) if host.exists(card.node)]:
            return granted
    return []


def explain_no_cards(host: Host) -> tuple[str | None, DeviceUnavailableError]:
    """The model that the host has, if any, and why `find_cards` found none."""
    if known := [card for layout in _LAYOUTS for card in _cards_in(host, layout)]:
        complaint = host.env.get("HABANA_RUNTIME_ERROR")
        return known[0].model, unusable(
            Status.no_driver,
            f"The host has {known[0].model} cards, but none has a device node here, such as {known[0].node}"
            + (f" (the container runtime says: {complaint})" if complaint else ""),
            "Start the container with --runtime=habana -e HABANA_VISIBLE_DEVICES=all, "
            "or ask Kubernetes for the resource habana.ai/gaudi.",
        )
    for address in pci_devices(host, _HABANA):
        if model := _model(host, f"{_PCI}/{address}"):
            return model, unusable(
                Status.no_driver,
                f"A {model} card is on the PCI bus at {address}, but the habanalabs driver has not taken it",
                "Install habanalabs-dkms for the running kernel, then run: sudo modprobe habanalabs",
            )
    return None, unusable(Status.no_hardware, "No Gaudi card was found")


def fault_of(host: Host, card: Card) -> DeviceUnavailableError | None:
    if card.state.lower() in _FAILED:
        return unusable(
            Status.broken,
            f"The driver reports {card.node} as {card.state!r}",
            "Look for the cause with hl-smi and dmesg, then reload the habanalabs driver or restart the host.",
        )
    if not host.accessible(card.node):
        remedy = f"Join the group that owns it, or run: sudo chmod 666 {card.node}"
        return unusable(Status.no_driver, f"This user may not open {card.node}", remedy)
    return None


def _cards_in(host: Host, layout: _Layout) -> list[Card]:
    cards = []
    for name in host.list(layout.sysfs):
        entry = f"{layout.sysfs}/{name}"
        # Each card has a second entry, for its control node.
        if not re.fullmatch(f"{layout.stem}[0-9]+", name):
            continue
        if layout.stem == "accel" and _text(host, f"{entry}/device/vendor") != _HABANA:
            continue
        folder = entry + layout.attributes
        if model := _model(host, folder):
            slot = _text(host, f"{folder}/module_id")
            module = int(slot) if re.fullmatch("[0-9]{1,4}", slot) else None
            address, state = _text(host, f"{folder}/pci_addr") or None, _text(host, f"{folder}/status")
            cards.append(Card(model, f"{layout.nodes}/{name}", module, address, state))
    return cards


def _model(host: Host, folder: str) -> str | None:
    """None for a Goya, which only runs inference. The driver's name comes first, since it also knows newer chips."""
    if named := re.match("GAUDI([0-9]*)", _text(host, f"{folder}/device_type")):
        return f"Gaudi{named[1]}"
    return _MODELS.get(_text(host, f"{folder}/device"))


def _text(host: Host, path: str) -> str:
    return (host.read(path) or "").strip()
