"""Lightning's checkpoints as files that any machine can open."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO

from accelerators import ArgumentError, CheckpointError, CollectiveError, Device, load_checkpoint, save_checkpoint
from accelerators.integrations._lightning.job import Job
from accelerators.plugin_utils import skipped_in_dry_run


class DeviceCheckpointIO(TorchCheckpointIO):
    """Lightning calls a checkpoint plugin on one rank only, and perhaps from another thread."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise ArgumentError("DeviceStrategy takes no storage_options. Pass a CheckpointIO plugin that uses them.")
        save_checkpoint(checkpoint, path, device=self._device, collective=False)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if map_location is not None:
            return super().load_checkpoint(path, map_location, weights_only)
        checkpoint: dict[str, Any] = load_checkpoint(path, weights_only=weights_only is not False)
        return checkpoint


def write(job: Job, plugin: CheckpointIO, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    """Every rank calls this, rank 0 writes, and a failure is raised on all."""
    # Rank 0 cannot compute the values alone while they depend on a collective that the others have only recorded.
    job.device.mark_step()
    try:
        with job.group.main_first() if job.group else nullcontext():
            if job.rank == 0 and not skipped_in_dry_run(job.device, path):  # A user's plugin would not check.
                plugin.save_checkpoint(checkpoint, path, storage_options=storage_options)
    except CollectiveError as error:
        if job.rank == 0:
            raise
        raise CheckpointError(f"Rank 0 could not save the checkpoint. {error}") from error
