"""Activation checkpointing through `Device.recompute`, which a plugin may tune for its device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import checkpoint
from transformers import TrainerCallback

from accelerators import Device

_ATTRIBUTE = "_gradient_checkpointing_func"
_OPTIONS = ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")


class RecomputeCallback(TrainerCallback):
    def __init__(self, device: Device) -> None:
        self._device = device

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if any((vars(args).get(name) or {}).get("use_reentrant") for name in _OPTIONS):
            return
        for module in model.modules():
            if _is_plain(vars(module).get(_ATTRIBUTE)):
                vars(module)[_ATTRIBUTE] = functools.partial(_recompute, self._device)


def _is_plain(function: object) -> bool:
    """Whether this is torch's function, with no offloading or other option that ours would lose."""
    is_torchs = isinstance(function, functools.partial) and function.func is checkpoint
    return is_torchs and getattr(function, "keywords", {}).keys() <= {"use_reentrant"}


def _recompute(device: Device, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return device.recompute(function, *args, **kwargs)
