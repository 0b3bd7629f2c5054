"""`Device.recompute` on an eager device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch.utils.checkpoint import checkpoint

from accelerators._utils.overrides import as_positional

T = TypeVar("T")


def recompute(device: torch.device, function: Callable[..., T], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> T:
    # torch's checkpoint would take keywords such as `debug` for itself.
    function, args = as_positional(function, args, kwargs)

    def segment(_anchor: torch.Tensor, *values: Any) -> T:
        return function(*values)

    # torch replays the generator and the autocast state of those devices only that it finds among the arguments.
    anchor = torch.empty(0, device=device)
    return cast(T, checkpoint(segment, anchor, *args, use_reentrant=False))
