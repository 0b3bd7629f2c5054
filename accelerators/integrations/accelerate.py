"""Hugging Face Accelerate on any registered device: `accelerator = create_accelerator()`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from accelerators.integrations._extras import needs_extra

with needs_extra("accelerate"):
    from accelerate import Accelerator

    from accelerators.integrations._huggingface.accelerator import DeviceAccelerator
    from accelerators.integrations._huggingface.state import choose_device

__all__ = ["create_accelerator"]


def create_accelerator(
    device: str | None = None, *, shard: bool | Mapping[str, Any] = False, **options: Any
) -> Accelerator:
    """An `Accelerator` on that device and its process group, under any launcher or none.

    Call this before anything else uses the device.

    Args:
        device: A device's name; by default, the best one here.
        shard: True, or a dict of `Device.shard`'s options, makes `prepare` shard each model over the ranks.
        **options: `Accelerator`'s own.
    """
    return DeviceAccelerator(choose_device(device, use_cpu=options.pop("cpu", False)), shard, **options)
