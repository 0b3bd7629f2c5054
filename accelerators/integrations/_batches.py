"""What every adapter's data loader does with a batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from accelerators import Device


def device_batches(device: Device, batches: Iterable[Any], *, move: bool = True, non_blocking: bool) -> Iterator[Any]:
    """Move each batch with `Device.to`, which checks its values, and end a lazy graph once the loop has used it.

    This is not `Device.loader`, because each framework shares out and resumes its data by rules of its own.
    """
    for batch in batches:
        yield device.to(batch, non_blocking=non_blocking) if move else batch
        device.mark_step()
