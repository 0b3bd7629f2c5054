"""Finding Intel's GPUs."""

from __future__ import annotations

import re

from accelerators.builtin._gpu import inventory
from accelerators.builtin._gpu.inventory import GPU, Inventory
from accelerators.builtin._gpu.pci import DEVICES, Bus, Card
from accelerators.builtin._gpu.visible_devices import level_zero_visible
from accelerators.host import Host
from accelerators.protocol import Status

MASK = "ZE_AFFINITY_MASK"
ARC_A = "Arc A-series or Flex"
_SELECTOR = "ONEAPI_DEVICE_SELECTOR"
_VENDOR = "0x8086"
_INTEGRATED = "integrated graphics"
# By the start of the PCI device id. Only these are a reason to warn beside another build of torch.
_FAMILIES = {("0x56",): ARC_A, ("0xe2",): "Arc B-series", ("0x0bd", "0x0b6"): "Data Center GPU Max"}
_TWO_TILES = ("0x0bd4", "0x0bd5", "0x0bd6", "0x0bd7", "0x0b69")


def survey(host: Host, bus: Bus) -> Inventory | None:
    """None without any sign of such a GPU, and for integrated graphics beside another build of torch."""
    cards = [card for card in bus.cards(_VENDOR) if card.kind.startswith("0x03")]
    has_xpu = "xpu" in host.torch_build
    windows = has_xpu and not cards and (host.platform == "win32" or host.exists(inventory.WSL_NODE))
    if not (windows or any(has_xpu or _known_family(card) for card in cards)):
        return None
    mask = host.env.get(MASK, "").strip()
    if mask and inventory.hides_on_purpose(mask):
        return inventory.hidden(host, MASK)
    nodes = _render_nodes(host, cards)
    granted = [card for card, node in nodes.items() if host.accessible(node)]
    if nodes and not granted:
        return inventory.denied(next(iter(nodes.values())))
    if cards and not granted:
        remedy = "Load the i915 or xe driver; start a container with `--device /dev/dri`"
        return inventory.unusable(Status.no_driver, "An Intel GPU is present, but has no node in /dev/dri", remedy)
    if not has_xpu:
        return inventory.wrong_torch(host, "Intel", "XPU")

    granted.sort(key=lambda card: _family(card) == _INTEGRATED)
    whole_cards = host.env.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
    gpus = inventory.uncounted() if windows else _describe(granted, whole_cards)
    visible = level_zero_visible(mask, gpus, [*map(_tiles, granted)] if whole_cards and not windows else None)
    if not visible:
        grammar = "indices from 0 between commas; `card.tile` needs ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE"
        return inventory.selects_nothing(host, MASK, None if windows else len(gpus), grammar)
    selected = _selected(host.env.get(_SELECTOR, "").strip(), visible)
    if not selected:
        return inventory.selects_nothing(host, _SELECTOR, len(visible), "level_zero:gpu")
    # torch uses integrated graphics only where it sees no card.
    selected = [gpu for gpu in selected if gpu.model != _INTEGRATED] or selected
    return inventory.available(selected, counted=not windows or len(selected) < len(gpus))


def _render_nodes(host: Host, cards: list[Card]) -> dict[Card, str]:
    """The node of each card that has one."""
    names = [name for name in host.list("/dev/dri") if name.startswith("renderD")] if cards else []
    owners = {(host.resolve(f"/sys/class/drm/{name}/device") or "").rpartition("/")[2]: name for name in names}
    owners |= {
        card.address: name for card in cards for name in host.list(f"{DEVICES}/{card.address}/drm") if name in names
    }
    if not any(owners):  # A sandbox that hides which node is whose.
        owners = {card.address: name for card, name in zip(cards, names, strict=False)}
    return {card: f"/dev/dri/{owners[card.address]}" for card in cards if card.address in owners}


def _describe(cards: list[Card], whole_cards: bool) -> list[GPU]:
    gpus: list[GPU] = []
    for card in cards:
        tiles = 1 if whole_cards else _tiles(card)
        for tile in range(tiles):
            unique_id = f"{card.address}/{tile}" if tiles > 1 else card.address
            gpus.append(GPU(str(len(gpus)), unique_id=unique_id, model=_family(card)))
    return gpus


def _selected(selector: str, gpus: list[GPU]) -> list[GPU]:
    """What SYCL's own filter leaves. Of its large grammar, only a plain list of indices is followed."""
    if match := re.fullmatch(r"level_zero:([0-9]+(?:,[0-9]+)*)", selector):
        return [gpu for index, gpu in enumerate(gpus) if str(index) in match[1].split(",")]
    return [gpu._replace(unique_id=None) for gpu in gpus] if re.search(r"[0-9.!]", selector) else gpus


def _known_family(card: Card) -> str | None:
    return next((family for starts, family in _FAMILIES.items() if card.device.startswith(starts)), None)


def _family(card: Card) -> str:
    return _known_family(card) or (_INTEGRATED if ":00:" in card.address else f"Intel GPU {card.device}")


def _tiles(card: Card) -> int:
    return 2 if card.device in _TWO_TILES else 1
