"""Loading whole weights and optimizer state, which any layout may have saved, into this rank's shards."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from accelerators import CheckpointError, is_sharded, shard_like

# These choose the kernels of this device, so the current ones stay.
_LOCAL_OPTIONS = ("foreach", "fused", "capturable")


def load_module(module: Module, state: Mapping[str, Any], strict: bool) -> None:
    parts: Any = copy.copy(state)  # It keeps the versions that torch stores in an attribute.
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in parts and is_sharded(parameter):
            try:
                parts[name] = shard_like(parts[name], parameter)
            except CheckpointError as error:
                raise CheckpointError(
                    f"The checkpoint's {name} has the shape {list(parts[name].shape)}, which is not the module's. "
                    "Build the module as the saved run did."
                ) from error
    module.load_state_dict(parts, strict=strict)


def load_optimizer(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    groups, stored_groups = optimizer.param_groups, state["param_groups"]
    sizes, stored_sizes = ([len(group["params"]) for group in each] for each in (groups, stored_groups))
    if sizes != stored_sizes:
        raise CheckpointError(
            f"The checkpoint's optimizer has groups of {stored_sizes} parameters, but this one has {sizes}. "
            "Build the optimizer as the saved run did."
        )
    parts, options = dict(state["state"]), []
    for group, stored in zip(groups, stored_groups, strict=True):
        options.append(stored | {name: group[name] for name in _LOCAL_OPTIONS if name in group})
        for parameter, number in zip(group["params"], stored["params"], strict=True):
            if number in parts:
                parts[number] = {key: _part(value, parameter) for key, value in parts[number].items()}
    optimizer.load_state_dict({**state, "state": parts, "param_groups": options})


def _part(value: Any, parameter: torch.Tensor) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    # Always a copy, so that nothing keeps a mapped file open.
    return shard_like(value, parameter) if value.dim() and is_sharded(parameter) else value.clone()
