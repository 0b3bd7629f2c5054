"""Finding AMD's GPUs, which torch's ROCm build calls `cuda`."""

from __future__ import annotations

from accelerators._utils.parsing import whole_number
from accelerators.builtin._gpu import inventory
from accelerators.builtin._gpu.inventory import GPU, Inventory
from accelerators.builtin._gpu.pci import ACCELERATOR_CLASS, Board, find_boards
from accelerators.builtin._gpu.visible_devices import hip_visible, rocr_visible
from accelerators.host import Host
from accelerators.protocol import Status

_ROCR, HIP_MASK, _CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
_VENDOR = "0x1002"
_NODE = "/dev/kfd"
_TOPOLOGY = "/sys/class/kfd/kfd/topology/nodes"
# Discrete GPUs. Any other may be integrated graphics, which cause no warning if torch is not built for ROCm.
_INSTINCT_IDS = ("0x738", "0x740", "0x741")
_INSTINCT_TARGETS = ("gfx900", "gfx906", "gfx908", "gfx90a", "gfx94", "gfx95")
_RADEON_TARGETS = ("gfx1030", "gfx1031", "gfx1032", "gfx1100", "gfx1101", "gfx1102", "gfx120")


def masks(host: Host) -> list[str]:
    """The visibility variables in force, in the order in which they apply."""
    upper = HIP_MASK if HIP_MASK in host.env else _CUDA
    return [name for name in (_ROCR, upper) if name in host.env]


def survey(host: Host) -> Inventory | None:
    """The AMD GPUs or why they are unusable. None if there are none, or only integrated ones that torch can't use."""
    boards, nodes = find_boards(host, _VENDOR), _topology(host)
    has_rocm = "hip" in host.torch_build
    windows = has_rocm and not nodes and (host.platform == "win32" or host.exists(inventory.WSL_NODE))
    if not (windows or _has_discrete(boards, nodes) or (has_rocm and (boards or nodes or host.exists(_NODE)))):
        return None
    for variable in masks(host):
        if inventory.hides_on_purpose(host.env[variable]):
            return inventory.hidden(host, variable)
    if not windows and (unreachable := _unreachable(host, nodes)):
        return unreachable
    if not has_rocm:
        return inventory.wrong_torch(host, "AMD", "ROCm")
    if masks(host) == [_ROCR, HIP_MASK] and host.env[HIP_MASK].count(",") > host.env[_ROCR].count(","):
        reason = f"{HIP_MASK} lists more GPUs than {_ROCR}, which torch refuses"
        return inventory.unusable(Status.broken, reason, "Set only one of the two")

    granted = [node for node in nodes if host.accessible(_render_node(node))]
    gpus = inventory.uncounted() if windows else [_describe(index, node) for index, node in enumerate(granted)]
    for variable in masks(host):
        left = len(gpus)
        gpus = (rocr_visible if variable == _ROCR else hip_visible)(host.env[variable], gpus)
        if not gpus and variable != masks(host)[0]:
            reason = (
                f"{variable}={host.env[variable][:100]!r} selects no GPU, because it counts from 0 among the "
                f"{left} that {_ROCR}={host.env[_ROCR][:100]!r} leaves"
            )
            return inventory.unusable(Status.broken, reason, "Set only one of the two")
        if not gpus:
            return inventory.selects_nothing(host, variable, None if windows else left, "indices from 0 between commas")
    return inventory.available(gpus, counted=not windows or bool(masks(host)), stack="rocm")


def _topology(host: Host) -> list[dict[str, int]]:
    """The properties of each GPU. This skips the CPUs in the list, and the GPUs that a container may not read."""
    found = []
    for name in sorted(host.list(_TOPOLOGY), key=lambda name: (len(name), name)):
        lines = (line.split() for line in (host.read(f"{_TOPOLOGY}/{name}/properties") or "").splitlines())
        node = {words[0]: whole_number(words[1]) or 0 for words in lines if len(words) == 2}
        if node.get("simd_count") and node.get("gfx_target_version"):
            found.append(node)
    return found


def _has_discrete(boards: list[Board], nodes: list[dict[str, int]]) -> bool:
    instinct = any(
        board.kind.startswith(ACCELERATOR_CLASS) or board.device.startswith(_INSTINCT_IDS) for board in boards
    )
    return instinct or any(_target(node).startswith(_INSTINCT_TARGETS + _RADEON_TARGETS) for node in nodes)


def _unreachable(host: Host, nodes: list[dict[str, int]]) -> Inventory | None:
    if host.exists(_NODE) and not host.list(_TOPOLOGY):
        reason = f"{_NODE} is present, but ROCm cannot list its GPUs without {_TOPOLOGY}"
        return inventory.unusable(Status.no_driver, reason, "Let the container see the host's /sys")
    render_nodes = [path for node in nodes if host.exists(path := _render_node(node))]
    if not host.exists(_NODE) or not render_nodes:
        reason = f"An AMD GPU is present, but {'its node in /dev/dri' if host.exists(_NODE) else _NODE} is missing"
        remedy = "Load the amdgpu driver; start a container with `--device /dev/kfd --device /dev/dri`"
        return inventory.unusable(Status.no_driver, reason, remedy)
    if not host.accessible(_NODE):
        return inventory.denied(_NODE)
    return None if any(map(host.accessible, render_nodes)) else inventory.denied(render_nodes[0])


def _describe(index: int, node: dict[str, int]) -> GPU:
    uuid = f"GPU-{node['unique_id']:016x}" if node.get("unique_id") else None
    # The partitions of one board can share its UUID and PCI address, but never a render node.
    return GPU(str(index), uuid, _render_node(node), _target(node))


def _render_node(node: dict[str, int]) -> str:
    return f"/dev/dri/renderD{node.get('drm_render_minor', 0)}"


def _target(node: dict[str, int]) -> str:
    """90402 is gfx942."""
    version = node["gfx_target_version"]
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
