"""The strategy's `shard` argument, which may come from YAML."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from accelerators import ArgumentError, BaseDevice, Device, UnsupportedError

_NAMES = [name for name in inspect.signature(Device.shard).parameters if name not in ("self", "module")]


def shard_options(shard: Any) -> dict[str, Any] | None:
    """The options for `Device.shard`, or None for no sharding. A dtype and block classes may be given by name."""
    if shard is None or isinstance(shard, bool):
        return {} if shard else None
    if not isinstance(shard, Mapping) or not shard.keys() <= set(_NAMES):
        raise ArgumentError(f"shard is {shard!r:.100}, but must be True, False or a dict of {', '.join(_NAMES)}.")
    options = dict(shard)
    if isinstance(name := options.get("dtype"), str):
        options["dtype"] = getattr(torch, name.strip().lower().removeprefix("torch."), None)
        if not isinstance(options["dtype"], torch.dtype):
            raise ArgumentError(f"shard has dtype={name!r}, which is no dtype of torch. Use one such as 'bfloat16'.")
    blocks = options.get("blocks")
    names = [blocks] if isinstance(blocks, str) else blocks
    if isinstance(names, (list, tuple)) and names and all(isinstance(each, str) for each in names):
        options["blocks"] = functools.partial(_has_class_name, {each.strip().lower() for each in names})
    return options


def require_sharding(device: Device) -> None:
    """For several ranks, before any of them is started."""
    if "shard" not in device.capabilities:
        remedy = device.remedy_for("shard") if isinstance(device, BaseDevice) else None
        raise UnsupportedError(
            f"{device.name} cannot shard a model here. {(remedy or 'Use one rank').rstrip('.')}. "
            "A model that fits on one device needs no sharding: use DeviceStrategy() or strategy='accelerators'."
        )


def _has_class_name(names: set[str], module: torch.nn.Module) -> bool:
    return type(module).__name__.lower() in names
