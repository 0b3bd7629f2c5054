"""The logical NeuronCores that this process may use. One of them is one torch device."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from accelerators import DeviceUnavailableError, Host, Status
from accelerators.plugin_utils import unusable
from accelerators_neuron._flags import FLAGS, compiler_option
from accelerators_neuron._hardware import Chip, Hardware

VISIBLE = "NEURON_RT_VISIBLE_CORES"
CORE_SIZE_OPTIONS = ("--logical-nc-config", "--lnc", "-lnc")
_CORE_SIZE = "NEURON_LOGICAL_NC_CONFIG"
_RUNTIME_CORE_SIZE = "NEURON_RT_VIRTUAL_CORE_SIZE"
_CORE_SIZE_FILE = "/opt/aws/neuron/logical_nc_config"  # How EKS configures a node.
_MOST_CORES = 4096


class Cores(NamedTuple):
    ids: list[int]
    """In the order in which local ranks take them."""
    env: dict[str, str]
    """The size of a logical core, for the runtime. Empty if it is the chip's default."""
    size: int
    """Physical cores per logical core."""
    per_chip: int


def find_cores(host: Host, hardware: Hardware) -> Cores:
    size = _core_size(host, hardware.chip)
    per_chip = hardware.chip.physical_cores // size
    count = per_chip * len(hardware.granted)
    text = _users_list(host)
    ids = parse_cores(text)
    for core in ids:
        # torch-neuronx numbers a container's cores from 0, and AWS's Kubernetes scheduler across the host.
        if core >= count and core // per_chip not in hardware.granted:
            raise unusable(
                Status.broken,
                f"{VISIBLE}={text!r:.200} names core {core}, but there are only {count} cores here",
                f"Use ids from 0 to {count - 1}, or unset it.",
            )
    env = {} if size == _default_size(hardware.chip) else {_CORE_SIZE: str(size)}
    return Cores(ids or list(range(count)), env, size, per_chip)


def parse_cores(text: str) -> list[int]:
    """Expand a list such as `0-3,8`. Both stacks take an empty one as unset."""

    def malformed(fault: str) -> DeviceUnavailableError:
        remedy = "List each core once, as ids or rising ranges such as 0-3,8, or unset it."
        return unusable(Status.broken, f"{VISIBLE}={text!r:.200} {fault}", remedy)

    ids: list[int] = []
    for part in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?", part)
        if match is None:
            raise malformed(f"holds {part!r:.40}, which is neither a core id nor a range")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise malformed(f"holds the falling range {part}")
        if last >= _MOST_CORES or len(ids) > _MOST_CORES:
            raise malformed("names more cores than any instance has")
        ids += range(first, last + 1)
    if text.strip() and not ids:
        raise malformed("names no core")
    if len(set(ids)) < len(ids):
        raise malformed(f"names core {Counter(ids).most_common(1)[0][0]} more than once")
    return ids


def _users_list(host: Host) -> str:
    """The variable as it was before `import torch_xla`, which under torchrun narrows it to this rank's id."""
    now = host.env.get(VISIBLE, "")
    if "NEURON_PJRT_PROCESS_INDEX" not in host.env or "NEURON_PJRT_PROCESS_INDEX" in host.initial_env:
        return now
    before, local_rank = host.initial_env.get(VISIBLE, ""), host.env.get("LOCAL_RANK", "0")
    try:
        narrowed = parse_cores(before)[int(local_rank)] if before else int(local_rank)
    except (DeviceUnavailableError, ValueError, IndexError):
        return now
    # Any other value came from the script or from Ray, after the process had started.
    return before if now == str(narrowed) else now


def _default_size(chip: Chip) -> int:
    return 2 if chip.fuses_cores else 1


def _core_size(host: Host, chip: Chip) -> int:
    """Physical cores per logical core."""
    default = str(_default_size(chip))
    settings = {name: value for name in (_CORE_SIZE, _RUNTIME_CORE_SIZE) if (value := host.env.get(name, "").strip())}
    if settings.get(_CORE_SIZE) == default and _CORE_SIZE not in host.initial_env:
        del settings[_CORE_SIZE]  # The native stack writes the default during `import torch`.
    if not settings and chip.fuses_cores:
        found = re.search(rf"^[\s\ufeff]*{_CORE_SIZE}\s*=\s*(\S+)", host.read(_CORE_SIZE_FILE) or "", re.MULTILINE)
        settings = {f"{_CORE_SIZE} in {_CORE_SIZE_FILE}": found[1]} if found else {}
    allowed = sorted({"1", default})
    for name, value in settings.items():
        if value not in allowed:
            reason = f"{name} is {value!r:.40}, which {chip.name} does not offer"
            raise unusable(Status.broken, reason, f"Set it to {' or '.join(allowed)}, or unset it.")
    settings = settings or {f"the default of {_CORE_SIZE}": default}
    if compiled_for := compiler_option(host.env, *CORE_SIZE_OPTIONS):
        settings[f"--logical-nc-config in {FLAGS}"] = compiled_for
    if len(set(settings.values())) > 1:
        listed = ", ".join(f"{name} is {value:.40}" for name, value in settings.items())
        raise unusable(Status.broken, f"The size of a logical core is in dispute: {listed}", "Give them one value.")
    return int(next(iter(settings.values())))
