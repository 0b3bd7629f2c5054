"""The cards that ranks can use. The vendor's variables name a card by its module id, its slot in the server."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from accelerators import DeviceUnavailableError, Host, PlacementError, Ranks, Status
from accelerators.plugin_utils import unusable
from accelerators_hpu._hardware import Card, fault_of
from accelerators_hpu._vendor_writes import MODULE_ID, VISIBLE, wrote_module_id

_MOST_LISTED = 8
_NUMBER = re.compile("[0-9]{1,4}")
# These start every local rank with a copy of one environment.
_COPYING_LAUNCHERS = ("torchrun", "lightning")


class Modules(NamedTuple):
    addresses: dict[int, str | None]
    """The PCI address of each usable module, in the order in which local ranks take them."""
    left_out: list[DeviceUnavailableError]
    """Why each unusable card was skipped. An unusable card that the user listed is an error instead."""


def find_modules(host: Host, cards: list[Card]) -> Modules:
    listed = listed_modules(host)
    by_id = {card.module: card for card in cards if card.module is not None}
    if len(by_id) < len(cards):
        return _without_ids(host, cards, listed)
    if absent := [module for module in listed or () if module not in by_id]:
        raise unusable(
            Status.broken,
            f"{VISIBLE}={host.env[VISIBLE]!r} names module {absent[0]}, but this host has only {spell(sorted(by_id))}",
            "Choose among those, or unset it. A module id is not the number of the card's node in /dev.",
        )
    faults = {module: fault_of(host, by_id[module]) for module in listed or sorted(by_id)}
    usable = {module: by_id[module].address for module, fault in faults.items() if fault is None}
    left_out = [fault for fault in faults.values() if fault]
    if left_out and (listed or not usable):
        raise left_out[0]
    return Modules(usable, left_out)


def listed_modules(host: Host) -> list[int] | None:
    if (text := host.env.get(VISIBLE)) is None:
        return None
    entries = text.replace(",", " ").split()
    if not entries:
        raise unusable(Status.hidden, f"{VISIBLE} is empty", "Unset it, or list module ids in it.")
    modules = [int(entry) for entry in entries if _NUMBER.fullmatch(entry)]
    if len(set(modules)) < len(entries) or len(modules) > _MOST_LISTED:
        raise unusable(
            Status.broken,
            f"{VISIBLE}={text!r:.80} is not a list of up to {_MOST_LISTED} different module ids",
            "Write each one out, as in 0,1,2,3, or unset it to use every card.",
        )
    return modules


def requested_module(host: Host) -> int | None:
    """The module that the user, or a parent process, named for this process."""
    text = host.env.get(MODULE_ID, "").strip()
    if not text or wrote_module_id(host):
        return None
    if not _NUMBER.fullmatch(text):
        remedy = f"Unset it, and choose cards with {VISIBLE}."
        raise unusable(Status.broken, f"{MODULE_ID}={text!r:.80} is not a module id", remedy)
    return int(text)


def pinned_module(host: Host, modules: Modules, ranks: Ranks) -> int | None:
    """The module in HLS_MODULE_ID. None, with a warning, if that value was meant for another process."""
    module = requested_module(host)
    if module is None:
        return None
    inherited = host.initial_env.get(MODULE_ID) == host.env[MODULE_ID]
    if inherited and ranks.launcher in _COPYING_LAUNCHERS and ranks.local_world_size != 1:
        objection = "every rank on this host inherited it, and a card serves one process"
    elif module in modules.addresses:
        return module
    elif VISIBLE in host.env:
        objection = f"{VISIBLE}={host.env[VISIBLE]} does not list it"
    else:
        raise PlacementError(
            f"{MODULE_ID}={module} names no usable card: the modules here are {spell(modules.addresses)}. "
            "Set it to one of those, or unset it."
        )
    warnings.warn(f"{MODULE_ID}={module} is ignored: {objection}. Unset it, and choose with {VISIBLE}.", stacklevel=1)
    return None


def spell(modules: Iterable[int]) -> str:
    return ",".join(map(str, modules))


def _without_ids(host: Host, cards: list[Card], listed: list[int] | None) -> Modules:
    """For a driver that reports no module ids. Like the vendor, use the visible list, or else the local ranks."""
    faults = [fault for card in cards if (fault := fault_of(host, card))]
    usable = len(cards) - len(faults)
    if not usable:
        raise faults[0]
    return Modules(dict.fromkeys((listed or range(usable))[:usable]), faults)
