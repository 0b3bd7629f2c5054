"""Accelerate's process-wide state, filled in from our device and group.

Left alone, Accelerate picks a mode by the packages that it can import, and takes a device that it does not know for a
single process. MULTI_CPU is its one mode that assumes nothing but a torch.distributed group, so every device gets that.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import parse_flag_from_env

from accelerators import ArgumentError, Device, Group, PlacementError, RendezvousError, get_device
from accelerators.plugin_utils import normalize_name

_SHARDING_SWITCHES = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")
_REMEDY = (
    "Something replaced Accelerate's process-wide state, as building a plain TrainingArguments does. "
    "Use DeviceArguments instead, or create the accelerator afterwards."
)

_group: Group | None = None
_is_training = False
_ranks_per_batch = 1


class _ResetError(RendezvousError, AttributeError):
    """Also what Accelerate raises."""


class _UndetectedState(PartialState):  # type: ignore[misc]
    def _prepare_backend(self, *args: Any, **kwargs: Any) -> tuple[None, DistributedType]:
        return None, DistributedType.NO


def choose_device(name: str | None, *, use_cpu: bool) -> Device:
    """The named device, or the CPU where the framework's own switch for that is on."""
    if not (use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU")):
        return get_device(name)
    if normalize_name(name) not in (None, "cpu"):
        raise ArgumentError(
            f"The device is {name!r}, but an argument or ACCELERATE_USE_CPU also asks for the CPU. Drop one of them."
        )
    return get_device("cpu")


def refuse_sharding(options: Mapping[str, Any]) -> None:
    """`options` holds the arguments that would turn on one of the framework's own kinds of parallelism."""
    found = [name for name, value in options.items() if value]
    found += filter(parse_flag_from_env, (f"ACCELERATE_USE_{switch}" for switch in _SHARDING_SWITCHES))
    if found:
        raise ArgumentError(
            f"{found[0]} is set, but Accelerate's plugins work only on devices that it detects itself. Unset it, and "
            "pass shard=True, which shards the model on any device."
        )


def join(device: Device, timeout: timedelta | float = 1800) -> Group:
    """Start the device and its group, and make them Accelerate's."""
    global _group, _is_training
    group = device.init_process_group(timeout=timeout)
    if group is not _group or not is_filled_in() or _mismatch(PartialState._shared_state, group):
        AcceleratorState._reset_state(reset_partial_state=True)
        # All instances share these attributes, so the two methods are replaced for Accelerate's free functions too.
        _UndetectedState(cpu=True).__dict__.update(
            _cpu=device.device_type == "cpu",
            device=device.torch_device,
            backend=group.backend if group.world_size > 1 else None,
            distributed_type=_mode(group),
            num_processes=group.world_size,
            process_index=group.rank,
            local_process_index=group.ranks.local_rank,
            wait_for_everyone=_barrier,
            destroy_process_group=_close,
        )
    _group, _is_training = group, True
    return group


def is_ours() -> bool:
    """Whether the free functions use our group: from `join` until training has ended and the state is replaced."""
    return _is_training or (_group is not None and is_filled_in())


def is_filled_in() -> bool:
    """Whether Accelerate's state is still the one that `join` made."""
    return PartialState._shared_state.get("wait_for_everyone") is _barrier


def started_group() -> Group | None:
    return _group


def current_group() -> Group:
    """The group is kept in this module, not on the accelerator, optimizers and loaders, so that those pickle."""
    if _group is None:
        raise RendezvousError("This object was made in another process. Call create_accelerator() in this one.")
    return _group


def share_batches(ranks: int) -> None:
    """From now on so many neighbouring ranks get each batch, as tensor and context parallelism need."""
    global _ranks_per_batch
    _ranks_per_batch = ranks


def ranks_per_batch() -> int:
    return _ranks_per_batch


def data_rank() -> int:
    """This rank's place among the ranks that get different batches."""
    return current_group().rank // _ranks_per_batch


def data_world_size() -> int:
    return current_group().world_size // _ranks_per_batch


def verify(state: AcceleratorState) -> None:
    """Raise unless Accelerate agrees with the group on the ranks and the device."""
    group = current_group()
    if error := _mismatch(PartialState._shared_state, group):
        raise error
    try:
        _ = state.distributed_type
    except AttributeError as reset:
        raise _ResetError(f"{reset} {_REMEDY}") from None
    if error := _mismatch(vars(state), group):
        raise error


def _mismatch(state: Mapping[str, Any], group: Group) -> Exception | None:
    rank, world_size, mode = (state.get(name) for name in ("process_index", "num_processes", "distributed_type"))
    if (rank, world_size) != (group.rank, group.world_size):
        return RendezvousError(
            f"This is rank {group.rank} of {group.world_size}, but Accelerate takes it for rank {rank} of "
            f"{world_size}, so the ranks would not split the data. {_REMEDY}"
        )
    if mode != _mode(group):
        return RendezvousError(f"Accelerate is in the mode {mode}, but must be in {_mode(group)}. {_REMEDY}")
    if state.get("device") != group.device.torch_device:
        return PlacementError(
            f"This rank's device is {group.device.torch_device}, but Accelerate uses {state.get('device')}. {_REMEDY}"
        )
    return None


def _mode(group: Group) -> DistributedType:
    return DistributedType.MULTI_CPU if group.world_size > 1 else DistributedType.NO


# A stored training_args.bin, or a pickled Accelerator, holds Accelerate's state, which names these two functions.
def _barrier() -> None:
    if current_group().world_size > 1:
        current_group().barrier()


def _close(group: object = None) -> None:
    global _is_training
    _is_training = False
    current_group().close()
