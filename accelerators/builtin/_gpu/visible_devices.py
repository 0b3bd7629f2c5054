"""The visibility variables. Each function gives the GPUs that its runtime would show, in the runtime's order."""

from __future__ import annotations

import re
from collections.abc import Sequence

from accelerators._utils.parsing import whole_number
from accelerators.builtin._gpu.inventory import GPU

_FULL_UUID_LENGTH = 36


def cuda_visible(mask: str, gpus: Sequence[GPU]) -> list[GPU]:
    """CUDA_VISIBLE_DEVICES: the first entry fixes the kind, a bad entry ends the list, and a repeat empties it."""
    chosen: dict[GPU, GPU] = {}
    for entry in mask.split(","):
        if mask.startswith("MIG-"):
            gpu = _unlisted(entry, "MIG-")
        elif mask.startswith("GPU-"):
            gpu = _by_uuid(entry, gpus)
        else:
            # Read as by strtol: spaces and a sign may lead, and anything may follow.
            match = re.match(r"\s*([+-]?)0*([0-9]{1,9})(?![0-9])", entry)
            gpu = _by_index(match[2], gpus) if match and (match[1] != "-" or match[2] == "0") else None
        if gpu is None:
            break
        if gpu in chosen:
            return []
        chosen[gpu] = gpu._replace(name=entry) if mask.startswith("GPU-") else gpu
    # A board holds several MIG instances.
    return list(chosen.values())[: None if mask.startswith("MIG-") else len(gpus)]


def rocr_visible(mask: str, gpus: Sequence[GPU]) -> list[GPU]:
    """ROCR_VISIBLE_DEVICES: indices and UUIDs mix, and a bad entry or a repeat ends the list."""
    chosen: dict[GPU, GPU] = {}
    for entry in map(str.strip, mask.split(",")):
        by_uuid = entry.upper().startswith("GPU-")
        gpu = _by_uuid(f"GPU-{entry[4:]}", gpus) if by_uuid else _by_index(entry, gpus)
        if gpu is None or gpu in chosen:
            break
        chosen[gpu] = gpu._replace(name=entry) if by_uuid else gpu
    return list(chosen.values())[: len(gpus)]


def hip_visible(mask: str, gpus: Sequence[GPU]) -> list[GPU]:
    """HIP_VISIBLE_DEVICES, among what ROCR left: a repeat is skipped, and even a space or a leading zero is bad."""
    chosen: dict[GPU, None] = {}
    for entry in mask.split(","):
        gpu = _by_index(entry, gpus) if entry == str(whole_number(entry)) else _by_uuid(entry, gpus)
        if gpu is None:
            break
        chosen[gpu] = None
    return list(chosen)[: len(gpus)]


def level_zero_visible(mask: str, gpus: Sequence[GPU], tiles: Sequence[int] | None) -> list[GPU]:
    """ZE_AFFINITY_MASK: it filters without reordering, and skips what is out of range.

    `tiles` counts each GPU's tiles where devices are whole boards. Only then does `device.tile` mean anything.
    """
    if mask.strip() in ("", "default"):
        return list(gpus)
    chosen: dict[int, GPU] = {}
    for entry in filter(None, map(str.strip, mask.split(","))):
        device, dot, part = entry.partition(".")
        index, tile = whole_number(device), whole_number(part)
        if index is None or (dot and tile is None):
            return []
        if index >= len(gpus):
            continue
        gpu = gpus[index]
        if tile is None:
            chosen[index] = gpu
        elif tiles is not None and tile < tiles[index]:
            alone = gpu._replace(name=f"{index}.{tile}", unique_id=gpu.unique_id and f"{gpu.unique_id}/{tile}")
            chosen[index] = alone if chosen.get(index, alone) == alone else gpu
    return [chosen[index] for index in sorted(chosen)]


def _by_index(entry: str, gpus: Sequence[GPU]) -> GPU | None:
    index = whole_number(entry)
    return gpus[index] if index is not None and index < len(gpus) else None


def _by_uuid(entry: str, gpus: Sequence[GPU]) -> GPU | None:
    """The only GPU whose UUID starts with `entry`."""
    unlisted = _unlisted(entry, "GPU-")
    if unlisted is None:
        return None
    matches = [gpu for gpu in gpus if gpu.uuid and gpu.uuid.lower().startswith(entry.lower())]
    if len(matches) == 1:
        return matches[0]._replace(unique_id=matches[0].unique_id or matches[0].uuid)
    return None if matches or all(gpu.uuid for gpu in gpus) else unlisted


def _unlisted(entry: str, prefix: str) -> GPU | None:
    """A device that files do not describe. It is taken on trust until the runtime starts."""
    if not re.fullmatch(rf"{prefix}[\w/-]+", entry):
        return None
    return GPU(entry, unique_id=entry if len(entry) >= len(prefix) + _FULL_UUID_LENGTH else None)
