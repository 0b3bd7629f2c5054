"""`Device.full_state_dict`: a model's whole state on rank 0's host, gathered one tensor at a time."""

from __future__ import annotations

import re
from typing import Any

import torch

from accelerators._ops.dtensors import is_dtensor
from accelerators._ops.shards import row_shard
from accelerators._ops.wrappers import unwrap
from accelerators.errors import ArgumentError
from accelerators.protocol import Device, Group

# What torch.compile inserts into the keys of a submodule.
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


def full_state_dict(device: Device, group: Group | None, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"full_state_dict takes the model, not {type(model).__name__}.")
    # Otherwise rank 0 alone would run a lazy device's pending graph, and wait forever in a collective there.
    device.mark_step()
    keeps = group is None or group.rank == 0
    state = unwrap(model).state_dict(keep_vars=True)
    # Tied weights stay one tensor, by which save_pretrained and torch.save know to write them once.
    gathered: dict[int, Any] = {}
    for value in state.values():
        if id(value) not in gathered:
            gathered[id(value)] = _gather(value, keeps) if isinstance(value, torch.Tensor) else value
    return {_COMPILED.sub("", key): gathered[id(value)] for key, value in state.items()} if keeps else {}


@torch.no_grad()
def _gather(tensor: torch.Tensor, keeps: bool) -> torch.Tensor | None:
    if is_dtensor(tensor):
        tensor = tensor.full_tensor()
        tensor = getattr(tensor, "wait", lambda: tensor)()  # Every rank must finish the collective, not only rank 0.
    elif shard := row_shard(tensor):
        # On the hosts, so that a lazy device compiles nothing.
        tensor = shard.group.all_gather(tensor.cpu())[: shard.shape[0]]
    if not keeps:
        return None
    # Always a copy, which further training does not change.
    return tensor.detach().clone() if tensor.is_cpu else tensor.cpu().detach()
