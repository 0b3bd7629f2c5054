"""Finding the group that a save belongs to."""

from __future__ import annotations

from accelerators._runtime.state import current_device, default_group_exists, live_group
from accelerators.errors import CheckpointError
from accelerators.launchers._detect import get_ranks
from accelerators.protocol import Device, Group
from accelerators.registry import get_device


def job_group(device: Device | None, problem: str) -> Group | None:
    """The open group, or None for a lone process. `problem` ends the error for ranks that have none."""
    if group := live_group():
        return group
    if default_group_exists():
        return (device or current_device() or get_device()).init_process_group()
    if (world_size := get_ranks().world_size) > 1:
        raise CheckpointError(f"{world_size} ranks were launched but have no open process group, so {problem}.")
    return None
