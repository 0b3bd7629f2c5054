"""`shard=`: sharding a model in `prepare`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from accelerators import ArgumentError, Device, Group, ParallelModule, is_sharded
from accelerators.integrations._sharding.optimizers import recording_shards
from accelerators.integrations._sharding.options import Shard, ranks_per_batch, require_sharding, shard_options


def checked_options(group: Group, shard: Shard) -> dict[str, Any] | None:
    """The arguments for `Device.shard`, or None for no sharding. Raises now what would fail in `prepare`."""
    if (options := shard_options(shard)) is None:
        return None
    ranks_per_batch(options, group.world_size)
    if group.world_size > 1:
        require_sharding(group.device)
    if hasattr(mesh := options.get("mesh"), "size") and mesh.size() != group.world_size:  # type: ignore[union-attr]
        raise ArgumentError(
            "The mesh in shard= leaves out some ranks, but Accelerate's loaders give every rank other batches. "
            "Use a mesh of all ranks, or tensor= in its place."
        )
    return options


def shard(module: torch.nn.Module, device: Device, options: Mapping[str, Any]) -> ParallelModule:
    with recording_shards(module):
        if hasattr(type(module), "tie_weights") and all(each.is_meta for each in module.parameters()):
            cast(Any, module).tie_weights()  # init_empty_weights() and some releases of transformers leave them untied.
        return device.shard(module, **options)


def refuse_local_sgd(
    stock: Callable[..., None], self: Any, accelerator: Any, model: Any, local_sgd_steps: int, enabled: bool = True
) -> None:
    if enabled and accelerator.num_processes > 1 and is_sharded(model):
        raise ArgumentError(
            "LocalSGD averages the ranks' parameters, but in a sharded model those are different parts of it. "
            "Drop LocalSGD or shard=."
        )
    stock(self, accelerator, model, local_sgd_steps, enabled)
