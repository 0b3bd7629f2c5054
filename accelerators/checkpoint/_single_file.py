"""Checkpoints that open anywhere, are written once per job, and never cost the previous one."""

from __future__ import annotations

import os
import pickle
import warnings
from typing import Any

import torch

from accelerators._runtime.state import current_device, default_group_exists, live_group
from accelerators._utils.messages import describe
from accelerators.checkpoint import _atomic_io
from accelerators.checkpoint._serialize import PortableState, refused_name
from accelerators.errors import CheckpointError
from accelerators.launchers._detect import get_ranks
from accelerators.protocol import Device, Group
from accelerators.registry import get_device, list_devices


def save_checkpoint(
    state: Any, path: str | os.PathLike[str], *, device: Device | str | None = None, collective: bool = True
) -> None:
    """Save `state` as an ordinary `torch.save` of CPU tensors, to a local path or an fsspec URL.

    Every rank calls this, rank 0 writes, and a failure is raised on all. With `collective=False` the caller writes
    alone. `device` is the one that holds the tensors; by default, the one in use.
    """
    location = _location(path)
    device = get_device(device) if isinstance(device, str) else device
    group = _group_of_job(device, location) if collective else None
    device = device or current_device()
    # On every rank, since a pending graph can hold collectives that rank 0 would otherwise run alone.
    if device:
        device.mark_step()
    if (device or list_devices()[0]).dry_run:
        warnings.warn(
            f"{location} was not written: this run only extracts graphs, so its numbers are garbage.", stacklevel=2
        )
        return

    unsafe, failure = None, None
    if group is None or group.rank == 0:
        try:
            unsafe = _write(state, location)
        except Exception as error:
            failure = error
    problem = None if failure is None else _save_problem(location, failure)
    if group:
        problem = group.broadcast_object(problem)
    if problem:
        raise CheckpointError(problem) from failure
    if unsafe:
        warnings.warn(
            f"{location} was saved, but holds {unsafe}, so it opens only with weights_only=False. "
            "Store tensors, numbers, strings, lists and dicts instead.",
            stacklevel=2,
        )


def load_checkpoint(path: str | os.PathLike[str], *, weights_only: bool = True) -> Any:
    """Load a checkpoint onto the CPU. `weights_only=False` runs any code in the file, so it must be a trusted one."""
    location = _location(path)
    try:
        with _atomic_io.reading(location) as file:
            return _read(file, location, weights_only)
    except (OSError, ValueError, ImportError) as error:
        raise CheckpointError(f"Cannot open the checkpoint {location}: {_reason(error)}. Check the path.") from error


def _location(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise CheckpointError(f"A checkpoint's path must be a file name or a URL, but is {path!r:.60}.")
    return os.fsdecode(path)


def _group_of_job(device: Device | None, location: str) -> Group | None:
    if group := live_group():
        return group
    if default_group_exists():
        return (device or current_device() or get_device()).init_process_group()
    if (world_size := get_ranks().world_size) > 1:
        raise CheckpointError(
            f"{world_size} ranks were launched but have no open process group, so all would write {location}. "
            "Save before the group closes, or on one rank with collective=False."
        )
    return None


def _write(state: Any, location: str) -> str | None:
    portable = PortableState(state)
    with _atomic_io.replacing(location) as file:
        portable.write(file)
    return portable.unsafe_content()


def _save_problem(location: str, error: BaseException) -> str:
    # torch's zip writer fails again while closing, which hides the first error.
    cause = error.__context__ if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError) else error
    remedy = "Free space or choose another path" if isinstance(cause, OSError) else "Check the state and the path"
    return f"Cannot save the checkpoint {location}: {_reason(cause)}. {remedy}; an earlier file there is untouched."


def _read(file: Any, location: str, weights_only: bool) -> Any:
    try:
        return torch.serialization.load(file, map_location="cpu", weights_only=weights_only)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            problem = f"it holds {refused_name(error)}. If you trust the file, pass weights_only=False"
        elif isinstance(error, (ImportError, AttributeError)) and not weights_only:
            problem = f"it needs code that is missing here ({describe(error)}). Install or import that"
        else:
            problem = "it is truncated, damaged or not a torch checkpoint. Copy it again, or use an earlier one"
        raise CheckpointError(f"Cannot load the checkpoint {location}: {problem}.") from error


def _reason(error: BaseException) -> str:
    return (error.strerror if isinstance(error, OSError) else None) or describe(error).rstrip(".")
