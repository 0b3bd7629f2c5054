"""Loading the vendor's bridge, claiming the card, and checking that both match the probe."""

from __future__ import annotations

import os
import warnings
from importlib import import_module
from types import ModuleType

import torch

from accelerators import DTypePolicy, Host, Placement, PlacementError, Probe, Ranks, Status
from accelerators.plugin_utils import unusable
from accelerators_hpu._configure import BF16_LIST, FP32_LIST
from accelerators_hpu._hardware import find_cards
from accelerators_hpu._op_lists import read_file
from accelerators_hpu._software import INT64, MODE
from accelerators_hpu._vendor_writes import ANY_MODULE, MODULE_ID, VISIBLE

# The vendor's own lists have these, although they name no operator.
_HARMLESS_NAMES = ("truediv", "iadd")


def start(host: Host, probe: Probe, policy: DTypePolicy, ranks: Ranks, placement: Placement) -> ModuleType | None:
    """Load the bridge and claim the card. Returns the module that has `mark_step` in lazy mode, and else None."""
    core, hpu, hccl, internal = (
        import_module(f"habana_frameworks.torch.{name}")
        for name in ("core", "hpu", "distributed.hccl", "utils.internal")
    )
    loaded = "lazy" if internal.is_lazy() else "eager"
    if loaded != probe.stack:
        raise unusable(
            Status.broken,
            f"habana_frameworks.torch is already loaded in {loaded} mode, but {MODE} now means {probe.stack}",
            f"Set {MODE} to exactly 0 or 1 before torch is imported.",
        )
    if was_running := hpu.is_initialized():
        _check_earlier_claim(host, probe, ranks, placement)
    if not hpu.is_available():
        remedy = "Check with hl-smi that the driver works, and that its release is the bridge's."
        raise unusable(Status.no_driver, "The Gaudi runtime finds no card, although /dev has one", remedy)
    if ranks.world_size > 1 and ranks.local_rank is not None:
        # The bridge reads only torchrun's and Open MPI's variables, and needs the world size when it claims.
        hccl.initialize_distributed_hpu(world_size=ranks.world_size, rank=ranks.rank, local_rank=ranks.local_rank)
    if placement.physical == ANY_MODULE:
        os.environ.pop(MODULE_ID, None)  # It was set for the import alone.
    try:
        hpu.init()
    except RuntimeError as error:
        wanted = "any card" if placement.physical == ANY_MODULE else f"module {placement.physical}"
        raise unusable(
            Status.broken,
            f"The Gaudi runtime could not claim {wanted} ({error})",
            f"A card serves one process: see with hl-smi which are free, and list those in {VISIBLE}.",
        ) from error
    if not was_running:  # A torch.manual_seed() from before the bridge was loaded has not reached the card.
        hpu.manual_seed_all(torch.initial_seed())
    if "int64" not in policy.narrowed:
        _check_int64()
    _warn_of_unknown_ops()
    return core if loaded == "lazy" else None


def _check_earlier_claim(host: Host, probe: Probe, ranks: Ranks, placement: Placement) -> None:
    """Raise if the script already holds another card. Without a module id, the vendor took the first free one."""
    held = host.env.get(MODULE_ID, "").strip()
    any_will_do = ranks.local_world_size == 1 and probe.count == len(find_cards(host))
    if placement.physical not in (held, ANY_MODULE) and (held or not any_will_do):
        raise PlacementError(
            f"This process already holds {f'Gaudi module {held}' if held else 'the first Gaudi card that was free'}, "
            f"but rank {ranks.rank} belongs on module {placement.physical}. "
            "Call device.init_process_group() or device.activate() before making a tensor on hpu."
        )


def _check_int64() -> None:
    """The bridge reads its switch once, and eager mode would silently wrap large values."""
    large = torch.tensor([2**40], device="cpu")
    try:
        kept = torch.equal(large.to("hpu").cpu(), large)
    except RuntimeError:  # Lazy mode checks the range.
        kept = False
    if not kept:
        remedy = f"Set {INT64} before torch is imported: to 1 for real int64, or to 0 to have values range-checked."
        raise unusable(Status.broken, "The card stores int64 as int32, although its settings now say otherwise", remedy)


def _warn_of_unknown_ops() -> None:
    for variable in (BF16_LIST, FP32_LIST):
        names = read_file(os.environ[variable], variable) if os.environ.get(variable) else []
        if unknown := [name for name in names if name not in _HARMLESS_NAMES and not hasattr(torch.ops.aten, name)]:
            warnings.warn(
                f"torch has no operator named {', '.join(unknown)}, so Gaudi's autocast ignores that entry of "
                f"{variable}. Use the names in torch.ops.aten, such as cross_entropy_loss.",
                stacklevel=1,
            )
