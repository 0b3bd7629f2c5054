"""Loading whole optimizer state, which any layout may have saved, into this rank's shards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from accelerators import is_sharded, shard_like

# These choose kernels, which the device that saved may have had and this one may lack.
_KERNEL_OPTIONS = ("foreach", "fused", "capturable")


def load_optimizer(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
    """Load a whole state into an optimizer of any parameters, sharded or not. torch reports groups that differ."""
    groups = state["param_groups"]
    numbers = (number for group in groups for number in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    parts = {
        number: cut_state(state["state"][number], parameter)
        for number, parameter in zip(numbers, parameters, strict=False)
        if number in state["state"]
    }
    kernels = [{key: own[key] for key in _KERNEL_OPTIONS if key in own} for own in optimizer.param_groups]
    if len(groups) == len(kernels):
        groups = [group | own for group, own in zip(groups, kernels, strict=True)]
    optimizer.load_state_dict({**state, "state": state["state"] | parts, "param_groups": groups})


def cut_state(state: Mapping[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    """One parameter's whole optimizer state, as this rank holds it."""
    return {key: _part(value, parameter) for key, value in state.items()}


def _part(value: Any, parameter: torch.Tensor) -> Any:
    if not torch.is_tensor(value):
        return cut_state(value, parameter) if isinstance(value, dict) else value
    if is_sharded(parameter) and value.shape == parameter.shape:  # Other state, such as Adafactor's, stays whole.
        return shard_like(value, parameter)
    # torch keeps a tensor that it need not move, which would hold a memory-mapped file open.
    return value.clone() if not value.dim() or value.device == parameter.device else value
