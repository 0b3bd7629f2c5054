"""Starting torch_xla's runtime, and proving that it is the one that was asked for."""

from __future__ import annotations

import functools
import os

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

import accelerators._compat.xla  # noqa: F401
from accelerators.errors import DeviceUnavailableError, PlacementError, RendezvousError
from accelerators.protocol import Probe, Ranks, Status
from accelerators.upstream import installed
from accelerators.xla._autocast import register_autocast_rules
from accelerators.xla._batchnorm import register_batch_norm
from accelerators.xla._kept_views import note_views
from accelerators.xla._operators import register_operators
from accelerators.xla._patches import patch_torch
from accelerators.xla._recompute import support_torch_checkpoint
from accelerators.xla._settings import functionalizes

_START_FIRST = "Call init_process_group() before anything makes an XLA tensor or asks torch_xla for a device or a rank"


def start(name: str, pjrt_device: str, ranks: Ranks, compiles_sort: bool) -> None:
    """A runtime that is already up, as under torch_xla's own spawn, is kept if it passes the same checks."""
    was_running = torch_xla._XLAC._xla_runtime_is_initialized()
    device = torch_xla.device(0)
    _require_hardware(name, pjrt_device, xm.xla_device_hw(device), was_running)
    register_autocast_rules()
    register_batch_norm()
    register_operators(compiles_sort)
    support_torch_checkpoint()
    patch_torch()
    if not functionalizes() and installed("torch", since="2.9"):  # Older releases cannot call a replaced kernel.
        note_views()
    _follow_torchs_seed()
    if not was_running:  # Otherwise the script may have seeded torch_xla itself.
        xm.set_rng_state(torch.initial_seed())
    if ranks.world_size > 1:
        own_devices = xm.get_xla_supported_devices()
        if len(own_devices) > 1:
            raise _misplaced(f"Rank {ranks.rank} holds {len(own_devices)} {name} devices instead of one", was_running)
        # Until this call the world size is 1, and every all-reduce returns its input.
        xm.set_replication(device, own_devices)
    if xr.world_size() != ranks.world_size:
        raise _misplaced(
            f"The launcher ({ranks.launcher}) started a world of {ranks.world_size}, but the XLA runtime has a world "
            f"of {xr.world_size()}, so collectives would not join the right ranks",
            was_running,
        )
    if dist.is_initialized() and dist.get_backend() == "xla" and dist.get_rank() != xr.global_ordinal():
        raise RendezvousError(
            f"The default xla group calls this process rank {dist.get_rank()}, but the runtime calls it "
            f"{xr.global_ordinal()}, so gathers would come in the wrong order. Start the group with "
            "device.init_process_group(), or with init_method='xla://'."
        )


@functools.cache
def _follow_torchs_seed() -> None:
    """Make `torch.manual_seed` reach the device, as it reaches a GPU, also for code that has already imported it."""
    stock, owner = torch.random._seed_custom_device, os.getpid()

    def seed_devices(seed: int) -> None:
        stock(seed)
        if os.getpid() == owner:  # A DataLoader's forked worker seeds itself, and cannot use the runtime.
            xm.set_rng_state(int(seed) % 2**64)

    vars(torch.random)["_seed_custom_device"] = seed_devices


def _require_hardware(name: str, wanted: str, found: str, was_running: bool) -> None:
    if found != wanted:
        reason = f"xla:0 is really {'the host CPU' if found == 'CPU' else found}, not {wanted}"
        remedy = f"Check that the {wanted} runtime for torch_xla is installed, with `accelerators doctor`"
        if was_running:
            reason, remedy = f"{reason}, because the XLA runtime was already started there", _START_FIRST
        probe = Probe(Status.broken, reason=reason, remedy=remedy)
        raise DeviceUnavailableError(f"{name} is unusable: {reason}. {remedy}.", probe)


def _misplaced(finding: str, was_running: bool) -> PlacementError:
    if was_running:
        return PlacementError(f"{finding}: the runtime was already started with another placement. {_START_FIRST}.")
    return PlacementError(f"{finding}. Unset the variables that describe another job to this device's runtime.")
