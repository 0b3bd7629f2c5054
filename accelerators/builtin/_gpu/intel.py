"""Finding Intel's GPUs."""

from __future__ import annotations

import re

from accelerators.builtin._gpu import inventory
from accelerators.builtin._gpu.inventory import GPU, Inventory
from accelerators.builtin._gpu.pci import DEVICES, Board, find_boards
from accelerators.builtin._gpu.visible_devices import level_zero_visible
from accelerators.host import Host
from accelerators.protocol import Status

MASK = "ZE_AFFINITY_MASK"
ARC_A = "Arc A-series or Flex"
_SELECTOR = "ONEAPI_DEVICE_SELECTOR"
_VENDOR = "0x8086"
_INTEGRATED = "integrated graphics"
# Discrete GPUs, by the start of the PCI device id. Only these cause a warning if torch is not built for XPU.
_FAMILIES = {("0x56",): ARC_A, ("0xe2",): "Arc B-series", ("0x0bd", "0x0b6"): "Data Center GPU Max"}
_TWO_TILES = ("0x0bd4", "0x0bd5", "0x0bd6", "0x0bd7", "0x0b69")


def survey(host: Host) -> Inventory | None:
    """The Intel GPUs or why they are unusable. None if there are none, or only integrated ones that torch can't use."""
    boards = [board for board in find_boards(host, _VENDOR) if board.kind.startswith("0x03")]
    has_xpu = "xpu" in host.torch_build
    unlisted = has_xpu and not boards and _hides_its_boards(host)
    if not (unlisted or any(has_xpu or _known_family(board) for board in boards)):
        return None
    mask = host.env.get(MASK, "").strip()
    if mask and inventory.hides_on_purpose(mask):
        return inventory.hidden(host, MASK)
    nodes = _render_nodes(host, boards)
    granted = [board for board, node in nodes.items() if host.accessible(node)]
    if nodes and not granted:
        return inventory.denied(next(iter(nodes.values())))
    if boards and not granted:
        remedy = "Load the i915 or xe driver; start a container with `--device /dev/dri`"
        return inventory.unusable(Status.no_driver, "An Intel GPU is present, but has no node in /dev/dri", remedy)
    if not has_xpu:
        return inventory.wrong_torch(host, "Intel", "XPU")

    granted.sort(key=lambda board: _family(board) == _INTEGRATED)
    composite = host.env.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
    gpus = inventory.uncounted() if unlisted else _describe(granted, composite)
    visible = level_zero_visible(mask, gpus, [*map(_tiles, granted)] if composite and not unlisted else None)
    if not visible:
        grammar = "indices from 0 between commas; `device.tile` needs ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE"
        return inventory.selects_nothing(host, MASK, None if unlisted else len(gpus), grammar)
    selected = _selected(host.env.get(_SELECTOR, "").strip(), visible)
    if not selected:
        return inventory.selects_nothing(host, _SELECTOR, len(visible), "level_zero:gpu")
    # torch uses integrated graphics only where it sees no discrete GPU.
    selected = [gpu for gpu in selected if gpu.model != _INTEGRATED] or selected
    return inventory.available(selected, counted=not unlisted or len(selected) < len(gpus))


def _hides_its_boards(host: Host) -> bool:
    """Whether there can be a GPU that no PCI bus shows: on Windows, on WSL2, and in a sandbox with a render node."""
    if host.platform == "win32" or host.exists(inventory.WSL_NODE):
        return True
    return not host.list(DEVICES) and any(name.startswith("renderD") for name in host.list("/dev/dri"))


def _render_nodes(host: Host, boards: list[Board]) -> dict[Board, str]:
    """The node of each board that has one."""
    names = [name for name in host.list("/dev/dri") if name.startswith("renderD")] if boards else []
    owners = {(host.resolve(f"/sys/class/drm/{name}/device") or "").rpartition("/")[2]: name for name in names}
    owners |= {
        board.address: name for board in boards for name in host.list(f"{DEVICES}/{board.address}/drm") if name in names
    }
    if not any(owners):  # A sandbox hides which node belongs to which board.
        owners = {board.address: name for board, name in zip(boards, names, strict=False)}
    return {board: f"/dev/dri/{owners[board.address]}" for board in boards if board.address in owners}


def _describe(boards: list[Board], composite: bool) -> list[GPU]:
    gpus: list[GPU] = []
    for board in boards:
        tiles = 1 if composite else _tiles(board)
        for tile in range(tiles):
            unique_id = f"{board.address}/{tile}" if tiles > 1 else board.address
            gpus.append(GPU(str(len(gpus)), unique_id=unique_id, model=_family(board)))
    return gpus


def _selected(selector: str, gpus: list[GPU]) -> list[GPU]:
    """What SYCL's own filter leaves. Of its large grammar, only plain lists of indices are followed."""
    # torch uses Level Zero alone, so the terms for other backends change nothing.
    terms = [term for term in selector.lower().split(";") if re.match(r"\s*!?(level_zero|\*)", term)]
    lists = [re.fullmatch(r"\s*level_zero:([0-9]+(?:,[0-9]+)*)\s*", term) for term in terms]
    if lists and all(lists):
        chosen = {index for match in lists if match for index in match[1].split(",")}
        return [gpu for index, gpu in enumerate(gpus) if str(index) in chosen]
    return [gpu._replace(unique_id=None) for gpu in gpus] if re.search(r"[0-9.!]", "".join(terms)) else gpus


def _known_family(board: Board) -> str | None:
    return next((family for starts, family in _FAMILIES.items() if board.device.startswith(starts)), None)


def _family(board: Board) -> str:
    return _known_family(board) or (_INTEGRATED if ":00:" in board.address else f"Intel GPU {board.device}")


def _tiles(board: Board) -> int:
    return 2 if board.device in _TWO_TILES else 1
