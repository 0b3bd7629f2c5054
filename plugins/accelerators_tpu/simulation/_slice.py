"""libtpu starting up under either stack, from the variables of `configure_topology` in torch_xla/_internal/tpu.py."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from accelerators.simulation import claim
from accelerators_tpu.simulation._machines import CHIPS


class Member(NamedTuple):
    """One process of a slice."""

    chips: int
    task: int
    processes: int
    addresses: list[str]


def join_slice(env: Mapping[str, str]) -> Member:
    # torch_tpu/csrc/common/environment.cc: of the two masks, the first wins unless it is empty.
    mask = env.get("TPU_VISIBLE_CHIPS") or env.get("TPU_VISIBLE_DEVICES")
    chips = [int(chip) for chip in mask.split(",")] if mask else list(range(CHIPS))
    if not set(chips) <= set(range(CHIPS)):
        raise RuntimeError(f"TPU initialization failed: this host has no chips {mask}")
    if (bounds := env.get("TPU_CHIPS_PER_PROCESS_BOUNDS")) and _size(bounds) != len(chips):
        raise RuntimeError(f"TPU initialization failed: {len(chips)} chips do not fill the bounds {bounds}")
    processes = _size(env.get("TPU_PROCESS_BOUNDS") or env.get("TPU_HOST_BOUNDS") or "1")
    member = Member(len(chips), 0, 1, []) if processes == 1 else _find_peers(env, len(chips), processes)
    for chip in chips:
        if not claim(f"TPU chip {chip}"):
            raise RuntimeError(f"TPU initialization failed: The TPU is already in use by another process (chip {chip})")
    return member


def _find_peers(env: Mapping[str, str], chips: int, processes: int) -> Member:
    addresses = env.get("TPU_PROCESS_ADDRESSES", "localhost").split(",")
    if len(addresses) != processes:  # The words are libtpu's, from Lightning-AI/pytorch-lightning#20244.
        raise RuntimeError(f"TPU initialization failed: Expected {processes} worker addresses, got {len(addresses)}")
    task, port = int(env.get("CLOUD_TPU_TASK_ID", 0)), env.get("TPU_PROCESS_PORT")
    if not 0 <= task < processes or addresses[task].rpartition(":")[2] != port:
        raise RuntimeError(
            f"The slice would never form: task {task} listens on port {port}, but its address names another"
        )
    return Member(chips, task, processes, addresses)


def _size(bounds: str) -> int:
    return math.prod(map(int, bounds.split(",")))
